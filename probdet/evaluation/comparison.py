"""Several sets of predictions side by side, with paired bootstrap intervals over images."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from probdet.data import GroundTruth, Predictions, read_ground_truth, read_predictions
from probdet.errors import InputError
from probdet.evaluation import bootstrap
from probdet.evaluation.evaluator import evaluate
from probdet.evaluation.report import Report, plain
from probdet.evaluation.resampled_report import ResampledReport
from probdet.evaluation.tables import LABELS, escaped, estimate, number, table
from probdet.files import PathLike
from probdet.progress import progress


@dataclass(frozen=True, repr=False)
class Comparison:
    """
    Attributes:
        metrics: by metric and then by name: `value`, `low` and `high`. All but the first also have
            a `difference` from the first, with those three and whether it is `significant`.
    """

    reports: dict[str, Report]
    metrics: dict[str, dict[str, dict[str, Any]]]
    resamples: int
    confidence: float

    def to_dict(self) -> dict[str, Any]:
        reports = {name: report.to_dict() for name, report in self.reports.items()}
        return {"version": 1, **vars(self), "reports": reports}

    def rows(self) -> tuple[list[str], list[list[str]]]:
        first, *others = self.reports
        header = ["Metric", first, *(cell for name in others for cell in (name, "difference"))]
        rows = []
        for metric, entries in self.metrics.items():
            cells = (e for entry in entries.values() for e in (entry, entry.get("difference")) if e)
            rows.append([LABELS.get(metric, metric), *map(estimate, cells)])
        cut, *cuts = (number(report.score_threshold) for report in self.reports.values())
        rows.append(["score threshold", cut, *(cell for other in cuts for cell in (other, ""))])
        return header, rows

    @property
    def notes(self) -> list[str]:
        first, report = next(iter(self.reports.items()))
        method = (
            f"{self.confidence:.0%} intervals from {self.resamples} paired resamples of "
            f"{report.images} images. Differences are from {first}; * marks those whose interval "
            "excludes 0, with no correction for the number of rows."
        )
        if len({report.score_threshold for report in self.reports.values()}) > 1:
            method += (
                " The thresholds differ, and keeping fewer detections improves box and class "
                "scores by itself: read them with the share missed, or give one threshold."
            )
        own = (f"{name}: {note}" for name, r in self.reports.items() for note in r.notes)
        return [method, *own]

    def table(self, markdown: bool = False) -> str:
        notes = (escaped(note, markdown) for note in self.notes)
        return "\n\n".join([table(*self.rows(), markdown), *notes])

    def __repr__(self) -> str:
        return self.table()


def compare(
    gt: PathLike | GroundTruth,
    predictions: Sequence[PathLike | Predictions] | Mapping[str, PathLike | Predictions],
    *,
    resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
    **options: Any,
) -> Comparison:
    """Compare each set with the first. `options` are those of `evaluate`."""
    if len(predictions) < 2 or resamples < 20 or not 0 < confidence < 1:
        raise InputError(
            "Give two or more predictions, 20 or more resamples and a confidence below 1."
        )
    named = predictions if isinstance(predictions, Mapping) else _named(predictions)
    gt, sets = read_ground_truth(gt), {name: read_predictions(p) for name, p in named.items()}
    # Images that one model was fitted on are left out for all, so that the pairs hold.
    fitted = next((p.metadata.fitted_on for p in sets.values() if p.metadata.fitted_on), None)
    reports = {
        name: evaluate(gt, p.with_metadata(fitted_on=fitted), **options) for name, p in sets.items()
    }

    figures = {
        name: _figures(report, resamples, seed)
        for name, report in progress(reports.items(), "Resampling", unit="file")
    }
    first = next(iter(figures.values()))
    metrics = {
        key: {name: _entry(key, own[key], first[key], confidence) for name, own in figures.items()}
        for key in first
    }
    return Comparison(reports, plain(metrics), resamples, confidence)


def _figures(report: Report, resamples: int, seed: int) -> dict[str, np.ndarray]:
    """For each metric, its value and then those in the resamples."""
    resampled = ResampledReport(report)
    once, drawn = np.ones((report.images, 1)), bootstrap.resamples(report.images, resamples, seed)
    blocks = [resampled(weights) for weights in chain([once], drawn)]
    return {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}


def _entry(key: str, values: np.ndarray, baseline: np.ndarray, confidence: float) -> dict[str, Any]:
    own = bootstrap.interval(values[0], values[1:], confidence)
    entry: dict[str, Any] = (own.within(0, 1) if "AP" in key else own)._asdict()
    if values is not baseline:
        gaps = values - baseline
        gap = bootstrap.interval(gaps[0], gaps[1:], confidence)
        entry["difference"] = {**gap._asdict(), "significant": gap.low > 0 or gap.high < 0}
    return entry


def _named(sets: Sequence[PathLike | Predictions]) -> dict[str, PathLike | Predictions]:
    """By the shortest kind of name that tells them apart."""
    paths = [Path(p.source if isinstance(p, Predictions) else p) for p in sets]
    root = os.path.commonpath([path.absolute().parent for path in paths])
    for names in (
        [path.stem for path in paths],
        [str(path.absolute().relative_to(root)) for path in paths],
        [f"{path.stem} {index}" for index, path in enumerate(paths, 1)],
    ):
        if len(set(names)) == len(sets):
            break
    return dict(zip(names, sets, strict=True))
