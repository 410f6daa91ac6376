"""The tables of classes and of slices that only the HTML report has room for."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from probdet.evaluation import Report
from probdet.evaluation.report import OBJECT_OUTCOMES, object_outcomes
from probdet.evaluation.slices import REGIONS_TOO_SMALL, Slice
from probdet.evaluation.tables import LABELS, number

Links = Mapping[tuple[str, int], str]  # the anchor of a slice's pictures, by its `by` and `index`

_BOX_FIGURES = ("coverage_90", "mean_half_width_90", "reg_energy")
_CLASSES_CAPTION = (
    "Each object is counted once: found by a correct detection, or else given the wrong class, "
    "poorly placed (IoU 0.1 to 0.5) or missed. These heed the class, which the partitions do not, "
    "so the totals may differ. False positives are on no object."
)
_SLICE_CAPTIONS = {
    "class": "By the predicted class.",
    "size": "By the predicted box: small is under 32 x 32 px, and large is from 96 x 96 px.",
    "score": "A true score equals the share that is correct.",
}


class Cell(NamedTuple):
    """A table's cell that is more than a plain value.

    Attributes:
        value: what is shown, and sorted by.
        remark: small print under it, such as its interval.
        link: the anchor that it leads to.
        fails: whether it is marked as a failure.
    """

    value: Any
    remark: str = ""
    link: str = ""
    fails: bool = False


class Table(NamedTuple):
    """A table of the page. The first cell of each row names it."""

    title: str
    header: Sequence[str]
    rows: list[list[Cell]]
    caption: str = ""


def page_table(
    title: str, header: Sequence[str], rows: Sequence[Sequence[Any]], caption: str = ""
) -> Table:
    """Return a table of values or `Cell`s, without the columns in which nothing is defined."""
    cells = [[each if isinstance(each, Cell) else Cell(each) for each in row] for row in rows]
    columns = [i for i in range(len(header)) if any(row[i].value is not None for row in cells)]
    shown = [[row[i] for i in columns] for row in cells]
    return Table(title, [header[i] for i in columns], shown, caption)


def class_table(report: Report, links: Links) -> Table:
    """Return what became of each class's objects, with the commonest class first."""
    gt, outcomes = report.details.kept.gt, object_outcomes(report)
    counts = [
        np.bincount(gt.label[outcomes == outcome], minlength=len(gt.classes)).tolist()
        for outcome in OBJECT_OUTCOMES
    ]
    rows: list[list[Any]] = []
    for index, entry in enumerate(report.per_class):
        false_positives = entry["false_positive"]["count"]
        if entry["objects"] or false_positives:
            name = Cell(entry["name"], link=links.get(("class", index), ""))
            fates = [column[index] for column in counts]
            rows.append([name, entry["objects"], *fates, false_positives, entry["AP"]])
    rows.sort(key=lambda row: -row[1])
    outcome_titles = [outcome.replace("_", " ") for outcome in OBJECT_OUTCOMES]
    header = ["Class", "objects", *outcome_titles, "false positives", "AP"]
    return page_table("Objects by class", header, rows, _CLASSES_CAPTION)


def slice_tables(report: Report, links: Links) -> list[Table]:
    """Return a table for each way of slicing. Failing classes come first, and then the largest."""
    header = ["detections", "images", *map(LABELS.__getitem__, _BOX_FIGURES)]
    header += ["mean score", "share correct", "score minus correct"]
    tables = []
    for by, caption in _SLICE_CAPTIONS.items():
        slices = [entry for entry in report.slices if entry["by"] == by]
        if by == "class":
            slices.sort(key=lambda entry: (not entry["failures"], -entry["detections"]))
        rows = [_slice_row(entry, links.get((by, entry["index"]), "")) for entry in slices]
        tables.append(page_table(f"Slices by {by}", [by.capitalize(), *header], rows, caption))
    return tables


def _slice_row(entry: Slice, link: str) -> list[Any]:
    """Return a slice's cells. Its failures stand under its name, which stays in view."""
    failures = [failure["failure"] for failure in entry["failures"]]
    coverage, width, energy = (_with_interval(entry[name]) for name in _BOX_FIGURES)
    precision = _with_interval(entry["precision"])
    return [
        Cell(entry["name"], ", ".join(failures), link, fails=bool(failures)),
        entry["detections"],
        entry["images"],
        coverage._replace(fails=REGIONS_TOO_SMALL in failures),
        width,
        energy,
        entry["mean_score"],
        precision._replace(fails=bool(set(failures) - {REGIONS_TOO_SMALL})),
        entry["mean_score"] - precision.value if entry["detections"] else None,
    ]


def _with_interval(estimate: dict[str, float | None]) -> Cell:
    if estimate["low"] is None:
        return Cell(estimate["value"])
    return Cell(estimate["value"], f"{number(estimate['low'])} to {number(estimate['high'])}")
