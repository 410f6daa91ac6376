"""Reports and other figures as tables of plain text or Markdown."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

LABELS = {
    "cls_nll": "class NLL",
    "cls_brier": "Brier",
    "reg_energy": "energy px",
    "reg_nll": "box NLL",
    "reg_mse": "MSE px2",
    "reg_entropy": "entropy",
    "sigma": "sigma px",
    "coverage_50": "in 50% region",
    "coverage_90": "in 90% region",
    "coverage_95": "in 95% region",
    "gate_95": "in 95% gate",
    "half_width_90": "median half-width px",
    "mean_half_width_90": "mean half-width px",
    "cls_mce": "class MCE",
    "reg_ce": "box CE",
    "reg_max_ce": "box max CE",
    "cls_entropy": "class entropy",
    "false_positives_per_image": "false positives per image",
    "missed_share": "share missed",
}
PARTITION_COLUMNS = tuple(LABELS)[:7]
REGION_COLUMNS = (
    "coverage_50",
    "coverage_90",
    "coverage_95",
    "half_width_90",
    "mean_half_width_90",
    "gate_95",
)
PARTITION_CAPTION = (
    "Counts are at IoU 0.5. Scores average over IoU 0.5 to 0.95 and classes; lower is better."
)


def number(value: object) -> str:
    """Return a table's cell: a float with as many decimals as suit its size, or a dash for None."""
    if value is None:
        return "-"
    if not isinstance(value, float):
        return str(value)
    if abs(value) < 10:
        return f"{value:.3f}"
    return f"{value:.2f}" if abs(value) < 1000 else f"{value:.0f}"


def estimate(entry: dict[str, Any]) -> str:
    """Return a value with its interval, starred if it is a significant difference."""
    if entry["value"] is None:
        return "-"
    bounds = f"{number(entry['value'])} ({number(entry['low'])}, {number(entry['high'])})"
    return bounds + (" *" if entry.get("significant") else "")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], markdown: bool = False) -> str:
    """Return an aligned table.

    Args:
        header: the columns' titles.
        rows: the cells. The first of each row is text, and the others are figures.
        markdown: whether to write Markdown instead of plain text.
    """
    cells = [[escaped(number(value), markdown) for value in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    if markdown:
        cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join(f"| {' | '.join(line)} |" if markdown else "  ".join(line) for line in lines)


def escaped(text: str, markdown: bool) -> str:
    """Return `text` without terminal control codes and, for Markdown, with its markup escaped."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return re.sub(r"([\\|*`<\[]|(?<!\w)_)", r"\\\1", text) if markdown else text


def _one_row(title: str, section: dict[str, Any]) -> str:
    return table([title, *(LABELS.get(key, key) for key in section)], [["", *section.values()]])


def partition_rows(report: dict[str, Any]) -> tuple[list[str], list[list[Any]]]:
    """Return the header and rows of the partitions' table, given `Report.to_dict()`."""
    rows = []
    for name, count in report["counts"].items():
        scores = report["partitions"].get(name, {})
        rows.append([name.replace("_", " "), count, *map(scores.get, PARTITION_COLUMNS)])
    return ["Partition", "count", *map(LABELS.__getitem__, PARTITION_COLUMNS)], rows


def _regions_caption(report: dict[str, Any]) -> str:
    if report["family"] is None:
        return "These predictions have no box distribution."
    if report["region_radii"] is not None:
        regions = "calibrated radii" if report["regions_calibrated"] else "Gaussian radii"
    else:
        state = "calibrated" if report["regions_calibrated"] else "uncalibrated"
        regions = f"{state} {report['family'].replace('_', ' ')}"
    return f"The same detections; {regions}. Half-widths are those of the 90% region."


def report_table(report: dict[str, Any]) -> str:
    """Return all that `evaluate` prints, given `Report.to_dict()`."""
    ap = {
        key: value
        for key, value in report["ap"].items()
        if key[:2] != "AR" or key in ("AR100", "AR300")
    }
    matched = report["matched"]
    regions = {key: matched[key] for key in REGION_COLUMNS}
    scores = {key: value for key, value in matched.items() if key not in regions}
    blocks = [
        f"{report['images']} images, {report['protocol']} protocol, score threshold "
        f"{number(report['score_threshold'])} ({report['score_threshold_origin']})",
        _one_row("Precision", ap),
        table(*partition_rows(report)) + f"\n{PARTITION_CAPTION}",
        _one_row("Matched", scores) + "\nAll detections on an object.",
        _one_row("Regions", regions) + f"\n{_regions_caption(report)}",
        _one_row("Calibration", report["calibration"]),
        *(_one_row(name, section) for name, section in report["further"].items()),
        "\n".join(f"Note: {escaped(note, False)}" for note in report["notes"]),
    ]
    return "\n\n".join(filter(None, blocks))
