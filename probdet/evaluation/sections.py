"""From matched and scored detections to the sections of a report."""

from collections.abc import Callable
from typing import Any

import numpy as np

from probdet.evaluation.matching.partitions import IGNORED, PARTITIONS, TAUS
from probdet.evaluation.metrics.calibration_errors import (
    marginal_calibration_errors,
    regression_calibration_errors,
)
from probdet.evaluation.metrics.scores import CellMeans, matched_scores, mean, partition_scores
from probdet.evaluation.report import Details
from probdet.structures import Predictions
from probdet.structures.fitted_images import calibration_images


def probabilistic_sections(details: Details, class_ap: dict[str, np.ndarray]) -> dict[str, Any]:
    _, kept, matches, scores, missed = details
    gt, classes, cells = kept.gt, len(kept.gt.classes), CellMeans(kept, matches, scores)
    errors = {"cls_mce": marginal_calibration_errors(kept, matches)}
    errors["reg_ce"], errors["reg_max_ce"] = regression_calibration_errors(kept, matches)
    counts = np.bincount(matches.partition[:, 0], minlength=IGNORED + 1)
    named_counts = dict(zip((*PARTITIONS, "ignored"), counts, strict=False))
    per_class = {
        "id": gt.classes.ids,
        "name": gt.classes.names,
        "objects": np.bincount(gt.label[~gt.crowd], minlength=classes),
        "missed": np.bincount(gt.label[missed], minlength=classes),
        **class_ap,
        **_by_partition(cells.by_class, cells.count[:, 0]),
    }
    per_tau = {"tau": TAUS, **errors, **_by_partition(cells.by_tau, cells.count.sum(2))}
    return {
        "counts": named_counts | {"missed": missed.sum()},
        "matched": _matched_section(details),
        "partitions": _by_partition(cells.overall),
        "calibration": {name: mean(values[~np.isnan(values)]) for name, values in errors.items()},
        "per_class": [_row(per_class, index) for index in range(classes)],
        "per_tau": [_row(per_tau, index) for index in range(len(TAUS))],
    }


def _matched_section(details: Details) -> dict[str, float]:
    """Return the plain means over all detections on an object, and the regions' median width."""
    on_object = details.on_object
    section = {name: mean(row[on_object]) for name, row in matched_scores(details.scores).items()}
    half_widths = details.scores["half_width_90"][on_object]
    section["half_width_90"] = float(np.median(half_widths)) if len(half_widths) else np.nan
    return section


def _by_partition(
    average: Callable[[int, str], Any], count: np.ndarray | None = None
) -> dict[str, dict[str, Any]]:
    return {
        name: ({} if count is None else {"count": count[partition]})
        | {score: average(partition, score) for score in partition_scores(partition)}
        for partition, name in enumerate(PARTITIONS)
    }


def _row(columns: dict[str, Any], index: int) -> dict[str, Any]:
    return {k: _row(v, index) if isinstance(v, dict) else v[index] for k, v in columns.items()}


def caveats(details: Details, predictions: Predictions) -> dict[str, Any]:
    """What a reader of the figures should know."""
    found, notes, singular = details.everything, list(details.everything.notes), 0
    if found.gt.files:
        notes.append(f"Read {', '.join(path.name for path in found.gt.files)}.")
    if reused := calibration_images(found.gt.images, predictions).sum():
        notes.append(
            f"{reused} images have the names of those that the calibration was fitted on. If they "
            "are the same, these figures flatter it."
        )
    if not len(found):
        notes.append("There are no detections.")
    if len(found) and found.probs is None:
        notes.append("The predictions have no cls_prob, so class scores and MCE are null.")
    if len(found) and found.predictions.covariance is None:
        notes.append("The predictions have no bbox_covar, so box scores other than MSE are null.")
    else:
        no_entropy = np.isnan(details.scores["reg_entropy"])
        singular = len(np.unique(details.matches.detection[no_entropy]))
    if singular:
        notes.append(
            f"{singular} kept detections have a singular covariance, so the NLL, entropy and "
            "coverage of any group with one of them are null."
        )
    return {"singular_covariances": singular, "notes": notes}
