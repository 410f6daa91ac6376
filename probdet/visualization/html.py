"""A report, a comparison or a sweep as one HTML file that needs no network."""

import base64
import hashlib
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from PIL import Image

from probdet.evaluation import Report
from probdet.evaluation.comparison import OWN_DETECTIONS_CAPTION, Comparison
from probdet.evaluation.severity import Sweep
from probdet.evaluation.tables import (
    LABELS,
    PARTITION_CAPTION,
    main_sections,
    number,
    partition_rows,
    slices_verdict,
)
from probdet.files import PathLike, write_text
from probdet.visualization import figures, summary
from probdet.visualization.page_tables import Table, class_table, page_table, slice_tables
from probdet.visualization.worst_cases import Gallery, worst_cases

_PLOT_CAPTIONS: dict[Callable[[figures.Reports], Figure], str] = {
    figures.class_reliability: "Below the line, scores are too high.",
    figures.box_reliability: "Below the line, regions are too small.",
    figures.error_against_sigma: "Above the line, sigma is too small.",
    figures.entropy_by_partition: "Median, quartiles, 5% and 95%. Mistakes should be less sure.",
    figures.entropy_against_iou: "Median and quartiles. Entropy should fall as IoU rises.",
}
# These keep the file small. The models of a comparison share the galleries.
_SLICE_GALLERIES, _FEWEST_SLICE_GALLERIES = 30, 4
_CROP_ENCODING = {"quality": 55, "method": 1}  # higher methods take far longer to save little


class _Model(NamedTuple):
    """What the page shows of one report.

    Attributes:
        name: its name in a comparison, or else empty.
        sections: the figures by label, and the caption, of each one-row table by title.
        galleries: by anchor.
        image_problems: what is wrong with each image that a crop needed.
    """

    name: str
    sections: dict[str, tuple[dict[str, Any], str]]
    partitions: Table
    slices_verdict: str
    slices: list[Table]
    classes: Table
    galleries: dict[str, Gallery]
    image_problems: list[str]


def write_html(
    result: Report | Comparison | Sweep, path: PathLike, images: PathLike | None = None
) -> None:
    """Write a page with a summary, sortable tables and plots.

    Args:
        result: what `probdet.evaluate`, `probdet.compare` or a sweep of corruptions gave.
        path: the file to write.
        images: the image folder. With it, the page also shows crops of the worst cases.
    """
    overview, severity_plot = [], None
    if isinstance(result, Comparison):
        reports, sentences, notes = result.reports, summary.of_comparison(result), result.notes[1:]
        overview = _comparison_tables(result)
    elif isinstance(result, Sweep):
        clean = result.reports[0]
        reports, sentences, notes = {"": clean}, summary.of_sweep(result), clean.notes
        overview = [page_table("Under corruption", *result.rows(), result.caption)]
        severity_plot = _plot_url(figures.severity_curves(result))
    else:
        reports, sentences, notes = {"": result}, summary.of_report(result), result.notes

    slice_galleries = max(_SLICE_GALLERIES // len(reports), _FEWEST_SLICE_GALLERIES)
    models = [
        _model(name, report, f"cases-{position}", images, slice_galleries)
        for position, (name, report) in enumerate(reports.items(), 1)
    ]
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
    )
    environment.filters |= {"number": number, "sha256": _sha256, "source": _PictureSources()}
    first = next(iter(reports.values()))
    html = environment.get_template("report.html.j2").render(
        ground_truth=Path(first.details.kept.gt.source).name,
        subject=" against ".join(name or _file_name(reports[name]) for name in reports),
        facts=_facts(reports),
        sentences=sentences,
        notes=notes,
        overview=overview,
        severity_plot=severity_plot,
        plots=_plots(reports),
        models=models,
        has_images=bool(images),
    )
    write_text(path, html.lstrip())


def _file_name(report: Report) -> str:
    return Path(report.details.everything.predictions.source).name


def _facts(reports: Mapping[str, Report]) -> list[tuple[str, str]]:
    """Return what was evaluated and how, as pairs of a term and its description."""
    first, facts = next(iter(reports.values())), []
    for name, report in reports.items():
        threshold = f"{number(report.score_threshold)} ({report.score_threshold_origin})"
        model = report.model or "not named in the file"
        if name:
            facts.append((name, f"{_file_name(report)}; model {model}; threshold {threshold}"))
        else:
            facts += [("Predictions", _file_name(report)), ("Model", model)]
            facts.append(("Score threshold", threshold))
    ground_truth = Path(first.details.kept.gt.source).name
    facts.append(("Ground truth", f"{ground_truth}, {first.images} images"))
    return [*facts, ("Protocol", first.protocol)]


def _comparison_tables(comparison: Comparison) -> list[Table]:
    """Return a table for each set against the first, which fits a page, and the partitions'."""
    header, rows = comparison.rows()
    tables = []
    for start in range(2, len(header), 3):
        columns = [0, 1, start, start + 1, start + 2]
        pair = [[row[column] for column in columns] for row in rows]
        defined = [row for row in pair if row[1:3] != ["-", "-"]]
        title = f"{header[start]} against {header[1]}"
        caption = comparison.notes[0] if start + 3 == len(header) else ""
        tables.append(page_table(title, [header[column] for column in columns], defined, caption))
    partitions = comparison.partition_rows()
    return [*tables, page_table("Partitions and calibration", *partitions, OWN_DETECTIONS_CAPTION)]


def _model(
    name: str, report: Report, anchor: str, images: PathLike | None, slice_galleries: int
) -> _Model:
    """Gather one report's tables and galleries. The galleries' anchors start with `anchor`."""
    as_dict, sections = report.to_dict(), {}
    for title, (section, caption) in main_sections(as_dict).items():
        defined = {LABELS.get(key, key): v for key, v in section.items() if v is not None}
        if defined:
            sections[title] = (defined, caption)

    galleries, problems = worst_cases(report, images, slice_galleries) if images else ([], [])
    by_anchor = {f"{anchor}-{position}": each for position, each in enumerate(galleries, 1)}
    links = {gallery.slice_key: link for link, gallery in by_anchor.items() if gallery.slice_key}
    return _Model(
        name=name,
        sections=sections,
        partitions=page_table("Partitions", *partition_rows(as_dict), PARTITION_CAPTION),
        slices_verdict=slices_verdict(as_dict),
        slices=slice_tables(report, links),
        classes=class_table(report, links),
        galleries=by_anchor,
        image_problems=problems,
    )


def _plots(reports: Mapping[str, Report]) -> list[tuple[str, str]]:
    """Return the URL and the caption of each plot that has something to show."""
    drawn = ((plot(reports), caption) for plot, caption in _PLOT_CAPTIONS.items())
    return [(_plot_url(figure), caption) for figure, caption in drawn if figure.axes[0].has_data()]


class _PictureSources:
    """Gives each crop's `img` its attributes, so that one shown several times is stored once."""

    def __init__(self) -> None:
        self._element_ids: dict[int, str] = {}

    def __call__(self, picture: Image.Image) -> dict[str, str]:
        if id(picture) in self._element_ids:
            return {"data-same-as": self._element_ids[id(picture)]}
        element_id = self._element_ids[id(picture)] = f"crop-{len(self._element_ids)}"
        return {
            "id": element_id,
            "src": _data_url(picture.save, "webp", **_CROP_ENCODING),
        }


def _plot_url(figure: Figure) -> str:
    return _data_url(figure.savefig, "png", dpi=130, metadata={"Software": None})


def _data_url(save: Callable[..., Any], image_format: str, **options: Any) -> str:
    """Return a URL that holds the picture that `save` writes."""
    encoded = io.BytesIO()
    save(encoded, format=image_format, **options)
    return f"data:image/{image_format};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _sha256(script: str) -> str:
    """Return the digest by which the page's security policy allows its own script and no other."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
