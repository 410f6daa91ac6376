"""From ground truth and predictions to a report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probdet.data import GroundTruth, Predictions, align, read_ground_truth, read_predictions
from probdet.errors import InputError, first_few
from probdet.evaluation import further
from probdet.evaluation.acceptance import acceptance
from probdet.evaluation.calibration import (
    marginal_calibration_errors,
    regression_calibration_errors,
)
from probdet.evaluation.challenge_ap import challenge_ap
from probdet.evaluation.coco_ap import CocoEvaluation
from probdet.evaluation.matching import IGNORED, LOCALIZATION_ERROR, PARTITIONS, TAUS
from probdet.evaluation.protocols import PROTOCOLS
from probdet.evaluation.report import Details, Report, plain
from probdet.evaluation.scores import (
    CellMeans,
    matched_scores,
    mean,
    partition_scores,
    score_matches,
)
from probdet.evaluation.shift import against_familiar
from probdet.files import PathLike
from probdet.gaussian import GAUSSIAN_RADII


def evaluate(
    gt: PathLike | GroundTruth,
    predictions: PathLike | Predictions,
    *,
    score_threshold: float | None = None,
    protocol: str = "default",
    metrics: Sequence[str] = (),
    in_distribution: Report | None = None,
    images: PathLike | None = None,
    class_map: Mapping[str, str] | None = None,
    keep_fitted: bool = False,
) -> Report:
    """Score any detector's predictions.

    Args:
        score_threshold: by default, the mean over classes of the score with the best F1.
        protocol: "default", or "harakeh2021" for comparing with published tables.
        metrics: further metrics by name, or ["all"].
        in_distribution: the same model's report on familiar images. It gives the default score
            threshold, and the `shift` section under `further`.
        images, class_map, keep_fitted: see `probdet.data.align`.
    """
    if protocol not in PROTOCOLS:
        raise InputError(f"There is no protocol {protocol!r}; choose from {first_few(PROTOCOLS)}.")
    if score_threshold is not None and not np.isfinite(score_threshold):
        raise InputError(f"The score threshold must be a number, not {score_threshold}.")
    metrics = further.chosen(metrics)
    gt = read_ground_truth(gt, masks="pdq" in metrics)
    predictions = read_predictions(predictions)
    if not len(gt.images):
        raise InputError(f"{gt.source} lists no images.")
    found = align(gt, predictions, images, class_map, keep_fitted)

    rules, coco, origin = PROTOCOLS[protocol], CocoEvaluation(found), "given"
    if score_threshold is None and in_distribution is not None:
        score_threshold, origin = in_distribution.score_threshold, "in-distribution"
    elif score_threshold is None:
        score_threshold = rules.mean_threshold(coco.best_f1_scores())
        origin = "no detection is correct" if score_threshold is None else "best F1 per class"
    kept = found if score_threshold is None else found[rules.confidence(found) >= score_threshold]
    matches, missed = rules.match(kept)
    details = Details(found, kept, matches, score_matches(kept, matches, rules.jitter), missed)

    ap, class_ap = coco.summary(), {"AP": coco.per_class()}
    if found.gt.verified is not None:
        class_ap["challenge_AP"] = values = challenge_ap(found)
        ap = {"challenge_AP": mean(values[~np.isnan(values)]), **ap}
    radii = predictions.metadata.radii
    sections: dict[str, Any] = {
        "protocol": protocol,
        "model": predictions.metadata.model,
        "images": len(found.gt.images),
        "ap": ap,
        "score_threshold": score_threshold,
        "score_threshold_origin": origin,
        "region_radii": radii or GAUSSIAN_RADII,
        "regions_calibrated": radii is not None,
        **_probabilistic(details, radii or GAUSSIAN_RADII, class_ap),
        **_caveats(details),
    }
    sections["further"], notes = further.compute(metrics, found, kept)
    sections["notes"] += notes
    if "certificate" in predictions.metadata.applied and "accepted" in predictions.extras:
        sections["further"]["certificate"] = acceptance(found, predictions)
    if in_distribution is not None:
        sections["further"]["shift"] = against_familiar(details, in_distribution.details)
    return Report(**plain(sections), details=details)


def on_object(details: Details) -> np.ndarray:
    """A mask of the rows that `matched` averages over."""
    return details.matches.partition[:, 0] <= LOCALIZATION_ERROR


def _probabilistic(
    details: Details, radii: tuple[float, ...], class_ap: dict[str, np.ndarray]
) -> dict[str, Any]:
    _, kept, matches, scores, missed = details
    cells = CellMeans(kept, matches, scores)
    reg_ce, reg_max_ce = regression_calibration_errors(kept, matches)
    errors = {
        "cls_mce": marginal_calibration_errors(kept, matches),
        "reg_ce": reg_ce,
        "reg_max_ce": reg_max_ce,
    }
    counts = np.bincount(matches.partition[:, 0], minlength=IGNORED + 1)
    rows = on_object(details)

    def by_partition(average: Any) -> dict[str, dict[str, Any]]:
        return {
            name: {score: average(partition, score) for score in partition_scores(partition)}
            for partition, name in enumerate(PARTITIONS)
        }

    def with_counts(tree: dict[str, dict[str, Any]], count: np.ndarray) -> dict[str, Any]:
        return {name: {"count": count[i], **tree[name]} for i, name in enumerate(PARTITIONS)}

    gt, classes = kept.gt, len(kept.gt.classes)
    per_class = {
        "id": gt.classes.ids,
        "name": gt.classes.names,
        "objects": np.bincount(gt.label[~gt.crowd], minlength=classes),
        "missed": np.bincount(gt.label[missed], minlength=classes),
        **class_ap,
        **with_counts(by_partition(cells.by_class), cells.count[:, 0]),
    }
    per_tau = {"tau": TAUS, **errors, **with_counts(by_partition(cells.by_tau), cells.count.sum(2))}
    return {
        "counts": dict(zip((*PARTITIONS, "ignored"), counts, strict=False))
        | {"missed": missed.sum()},
        "matched": {
            name: mean(values[rows]) for name, values in matched_scores(scores, radii).items()
        },
        "partitions": by_partition(cells.overall),
        "calibration": {name: mean(values[~np.isnan(values)]) for name, values in errors.items()},
        "per_class": [_row(per_class, index) for index in range(classes)],
        "per_tau": [_row(per_tau, index) for index in range(len(TAUS))],
    }


def _row(columns: dict[str, Any], index: int) -> dict[str, Any]:
    return {k: _row(v, index) if isinstance(v, dict) else v[index] for k, v in columns.items()}


def _caveats(details: Details) -> dict[str, Any]:
    found, notes, singular = details.everything, list(details.everything.notes), 0
    if found.gt.files:
        notes.append(f"Read {', '.join(path.name for path in found.gt.files)}.")
    if not len(found):
        notes.append("There are no detections.")
    if len(found) and found.probs is None:
        notes.append("The predictions have no cls_prob, so class scores and MCE are null.")
    if len(found) and found.covariance is None:
        notes.append("The predictions have no bbox_covar, so box scores other than MSE are null.")
    elif rows := len(np.unique(details.matches.detection[np.isnan(details.scores["reg_entropy"])])):
        singular = rows
        notes.append(
            f"{singular} kept detections have a singular covariance, so the NLL, entropy and "
            "coverage of any group with one of them are null."
        )
    return {"singular_covariances": singular, "notes": notes}
