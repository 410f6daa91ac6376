"""Several sets of predictions side by side, with paired bootstrap intervals over images."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from probdet.data import GroundTruth, Predictions, read_ground_truth, read_predictions
from probdet.data.hierarchy import with_ancestors
from probdet.errors import InputError
from probdet.evaluation import bootstrap
from probdet.evaluation.challenge_ap import challenge_verdicts
from probdet.evaluation.coco_ap import COCO_TAUS, CocoEvaluation
from probdet.evaluation.evaluator import evaluate, on_object
from probdet.evaluation.matching import FALSE_POSITIVE, rank_by_class
from probdet.evaluation.report import Report, plain
from probdet.evaluation.scores import CLASS_SCORES, matched_scores
from probdet.evaluation.tables import LABELS, escaped, estimate, number, table
from probdet.files import PathLike
from probdet.progress import progress

Statistics = Callable[[np.ndarray], dict[str, np.ndarray]]  # (I, B) weights -> (B,) by metric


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
        rows = [
            [LABELS.get(metric, metric)]
            + [
                estimate(e)
                for entry in entries.values()
                for e in (entry, entry.get("difference"))
                if e
            ]
            for metric, entries in self.metrics.items()
        ]
        cuts = [number(report.score_threshold) for report in self.reports.values()]
        return header, [
            *rows,
            ["score threshold", cuts[0], *(c for cut in cuts[1:] for c in (cut, ""))],
        ]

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
        return [
            method,
            *(f"{name}: {note}" for name, r in self.reports.items() for note in r.notes),
        ]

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

    images = next(iter(reports.values())).images
    values, draws = {}, {}
    for name, report in progress(reports.items(), "Resampling", unit="file"):
        statistics = _statistics(report)
        values[name] = {key: value[0] for key, value in statistics(np.ones((images, 1))).items()}
        blocks = [statistics(weights) for weights in bootstrap.resamples(images, resamples, seed)]
        draws[name] = {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}

    first, metrics = next(iter(reports)), dict[str, Any]()
    for key in values[first]:
        metrics[key] = entries = {}
        for name in reports:
            value, drawn = values[name][key], draws[name][key]
            entries[name] = bootstrap.interval(value, drawn, confidence)._asdict()
            if name != first:
                gap = bootstrap.interval(
                    value - values[first][key], drawn - draws[first][key], confidence
                )
                entries[name]["difference"] = {
                    **gap._asdict(),
                    "significant": gap.low > 0 or gap.high < 0,
                }
    return Comparison(reports, plain(metrics), resamples, confidence)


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


def _statistics(report: Report) -> Statistics:
    found, kept, matches, scores, missed = report.details
    coco, gt = CocoEvaluation(found, COCO_TAUS), found.gt
    objects = coco.gt[~coco.gt.crowd]
    ranked = rank_by_class(found, coco.image_rank[found.image])
    by_tau = [
        bootstrap.AveragePrecision(found, ranked, objects, *coco.verdicts(t)[:2], True)
        for t in COCO_TAUS
    ]

    others: dict[str, Callable[[np.ndarray], np.ndarray]] = {}
    if gt.verified is not None:
        ranked = rank_by_class(found, found.row)
        verdicts = challenge_verdicts(found)
        others["challenge_AP"] = bootstrap.AveragePrecision(
            found, ranked, with_ancestors(gt), *verdicts, False
        )
    rows, image = on_object(report.details), kept.image[matches.detection]
    values = matched_scores(scores, tuple(report.region_radii)) | {
        k: scores[k] for k in CLASS_SCORES
    }
    for name, value in values.items():
        others[name] = bootstrap.Mean(value[rows], image[rows], report.images)
    false = np.bincount(image[matches.partition[:, 0] == FALSE_POSITIVE], minlength=report.images)
    others["false_positives_per_image"] = bootstrap.Mean(
        false, np.arange(report.images), report.images
    )
    counted = missed | ~gt.crowd
    others["missed_share"] = bootstrap.Mean(missed[counted], gt.image[counted], report.images)

    def statistics(weights: np.ndarray) -> dict[str, np.ndarray]:
        ap = np.array([at_tau(weights) for at_tau in by_tau])
        rest = {name: statistic(weights) for name, statistic in others.items()}
        return {"AP": ap.mean(0), "AP50": ap[0], "AP75": ap[5], **rest}

    return statistics
