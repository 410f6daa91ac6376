"""A report, a comparison or a sweep as one HTML file that needs no network."""

import base64
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from probdet.data.images import image_folder
from probdet.evaluation import Report
from probdet.evaluation.comparison import Comparison
from probdet.evaluation.severity import Sweep
from probdet.evaluation.tables import LABELS, PARTITION_CAPTION, number, partition_rows
from probdet.files import PathLike, write_text
from probdet.visualization import figures, summary
from probdet.visualization.worst_cases import worst_cases

_PLOTS: dict[Callable[[figures.Reports], Figure], str] = {
    figures.class_reliability: "Below the line, scores are too high.",
    figures.box_reliability: "Below the line, regions are too small.",
    figures.error_against_sigma: "Above the line, sigma is too small.",
    figures.entropy_by_partition: "Median, quartiles, 5% and 95%. Mistakes should be less sure.",
    figures.entropy_against_iou: "Median and quartiles. Entropy should fall as IoU rises.",
}
_NOT_SHARED = "The other tables and the plots show each file's own detections above its threshold."


def write_html(
    result: Report | Comparison | Sweep, path: PathLike, images: PathLike | None = None
) -> None:
    """With the image folder, the page also shows crops of the worst cases."""
    page: dict[str, Any] = {"tables": []}
    if isinstance(result, Comparison):
        reports, sentences, notes = result.reports, summary.of_comparison(result), result.notes[1:]
        page["tables"].append(("Side by side", result.rows(), f"{result.notes[0]} {_NOT_SHARED}"))
    elif isinstance(result, Sweep):
        reports = {"": result.reports[0]}
        sentences = summary.of_sweep(result)
        notes = result.reports[0].notes
        page["tables"].append(("Under corruption", result.rows(), result.caption))
        page["severity"] = _plot(figures.severity_curves(result))
    else:
        reports, sentences, notes = {"": result}, summary.of_report(result), result.notes

    page["classes"], page["cases"] = [], {}
    for name, report in reports.items():
        owner = f"{name}: " if name else ""
        page["tables"].append(
            (f"{owner}Partitions", partition_rows(report.to_dict()), PARTITION_CAPTION)
        )
        for title, section in report.further.items():
            header = [LABELS.get(key, key) for key in section]
            page["tables"].append((owner + title, (header, [section.values()]), ""))
        page["classes"].append((f"{owner}Classes", _class_rows(report)))
        gt = report.details.kept.gt
        cases = worst_cases(report, image_folder(gt.images, gt.source, images)) if images else {}
        for kind, crops in cases.items():
            page["cases"][owner + kind] = [
                (_data(crop.save, "jpeg", quality=88), text) for crop, text in crops
            ]

    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
    )
    environment.filters["number"] = number
    html = environment.get_template("report.html.j2").render(
        title=f"probdet on {Path(gt.source).name}",
        sentences=sentences,
        notes=notes,
        plots=[(_plot(plot(reports)), caption) for plot, caption in _PLOTS.items()],
        **page,
    )
    write_text(path, html.lstrip())


def _class_rows(report: Report) -> tuple[list[str], list[list[Any]]]:
    header = ["Class", "objects", "AP", "true positives", "false positives", "missed"]
    scores = ("cls_nll", "reg_energy", "reg_entropy", "sigma")
    rows = []
    for own in sorted(report.per_class, key=lambda own: -own["objects"]):
        true, false = own["true_positive"], own["false_positive"]["count"]
        if own["objects"] or false:
            counts = [own["objects"], own["AP"], true["count"], false, own["missed"]]
            rows.append([own["name"], *counts, *(true[score] for score in scores)])
    return header + [f"TP {LABELS[score]}" for score in scores], rows


def _plot(figure: Figure) -> str:
    return _data(figure.savefig, "png", dpi=130, metadata={"Software": None})


def _data(save: Callable[..., Any], kind: str, **options: Any) -> str:
    save(buffer := io.BytesIO(), format=kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
