"""A report, a comparison or a sweep as one HTML file that needs no network."""

import base64
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from probdet.evaluation import Report
from probdet.evaluation.comparison import Comparison
from probdet.evaluation.severity import Sweep
from probdet.evaluation.tables import LABELS, PARTITION_CAPTION, number, partition_rows
from probdet.files import PathLike, write_text
from probdet.visualization import figures, summary
from probdet.visualization.worst_cases import worst_cases

_PLOT_CAPTIONS: dict[Callable[[figures.Reports], Figure], str] = {
    figures.class_reliability: "Below the line, scores are too high.",
    figures.box_reliability: "Below the line, regions are too small.",
    figures.error_against_sigma: "Above the line, sigma is too small.",
    figures.entropy_by_partition: "Median, quartiles, 5% and 95%. Mistakes should be less sure.",
    figures.entropy_against_iou: "Median and quartiles. Entropy should fall as IoU rises.",
}
_NOT_SHARED = "The other tables and the plots show each file's own detections above its threshold."


class _Table(NamedTuple):
    title: str
    header_and_rows: tuple[Any, Any]
    caption: str = ""


def write_html(
    result: Report | Comparison | Sweep, path: PathLike, images: PathLike | None = None
) -> None:
    """Write a page with a summary, tables and plots.

    Args:
        result: what `probdet.evaluate`, `probdet.compare` or a sweep of corruptions gave.
        path: the file to write.
        images: the image folder. With it, the page also shows crops of the worst cases.
    """
    tables, class_tables, severity_plot = [], [], None
    if isinstance(result, Comparison):
        reports, sentences, notes = result.reports, summary.of_comparison(result), result.notes[1:]
        tables.append(_Table("Side by side", result.rows(), f"{result.notes[0]} {_NOT_SHARED}"))
    elif isinstance(result, Sweep):
        clean = result.reports[0]
        reports, sentences, notes = {"": clean}, summary.of_sweep(result), clean.notes
        tables.append(_Table("Under corruption", result.rows(), result.caption))
        severity_plot = _plot_url(figures.severity_curves(result))
    else:
        reports, sentences, notes = {"": result}, summary.of_report(result), result.notes

    by_prefix = {f"{name}: " if name else "": report for name, report in reports.items()}
    for prefix, report in by_prefix.items():
        partitions = partition_rows(report.to_dict())
        tables.append(_Table(f"{prefix}Partitions", partitions, PARTITION_CAPTION))
        for title, section in report.further.items():
            header = [LABELS.get(key, key) for key in section]
            tables.append(_Table(prefix + title, (header, [section.values()])))
        class_tables.append(_Table(f"{prefix}Classes", _class_rows(report)))
    cases, image_problems = _worst_cases(by_prefix, images) if images else ({}, [])

    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
    )
    environment.filters["number"] = number
    gt = next(iter(reports.values())).details.kept.gt
    html = environment.get_template("report.html.j2").render(
        title=f"probdet on {Path(gt.source).name}",
        sentences=sentences,
        notes=notes,
        tables=tables,
        severity_plot=severity_plot,
        plots=[(_plot_url(plot(reports)), caption) for plot, caption in _PLOT_CAPTIONS.items()],
        class_tables=class_tables,
        cases=cases,
        image_problems=image_problems,
    )
    write_text(path, html.lstrip())


def _class_rows(report: Report) -> tuple[list[str], list[list[Any]]]:
    """Return the header and the rows of the table of classes, with the commonest first."""
    header = ["Class", "objects", "AP", "true positives", "false positives", "missed"]
    scores = ("cls_nll", "reg_energy", "reg_entropy", "sigma")
    rows = []
    for entry in sorted(report.per_class, key=lambda entry: -entry["objects"]):
        true_positives, false_count = entry["true_positive"], entry["false_positive"]["count"]
        if entry["objects"] or false_count:
            row = [entry["name"], entry["objects"], entry["AP"]]
            row += [true_positives["count"], false_count, entry["missed"]]
            rows.append(row + [true_positives[score] for score in scores])
    return header + [f"TP {LABELS[score]}" for score in scores], rows


def _worst_cases(
    reports_by_prefix: Mapping[str, Report], images: PathLike
) -> tuple[dict[str, list[tuple[str, str]]], list[str]]:
    """Return the crops' URLs and captions by title, and what is wrong with each unusable image."""
    cases, all_problems = {}, []
    for prefix, report in reports_by_prefix.items():
        crops_by_kind, problems = worst_cases(report, images)
        all_problems += problems
        for kind, crops in crops_by_kind.items():
            cases[prefix + kind] = [
                (_data_url(crop.picture.save, "jpeg", quality=88), crop.caption) for crop in crops
            ]
    return cases, list(dict.fromkeys(all_problems))


def _plot_url(figure: Figure) -> str:
    return _data_url(figure.savefig, "png", dpi=130, metadata={"Software": None})


def _data_url(save: Callable[..., Any], image_format: str, **options: Any) -> str:
    """Return a URL that holds the picture that `save` writes."""
    encoded = io.BytesIO()
    save(encoded, format=image_format, **options)
    return f"data:image/{image_format};base64,{base64.b64encode(encoded.getvalue()).decode()}"
