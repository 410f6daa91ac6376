"""From ground truth and predictions to a report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probdet.data import align, read_ground_truth, read_predictions
from probdet.distributions.gaussian import GAUSSIAN_RADII, Gaussian
from probdet.errors import InputError, check_choice
from probdet.evaluation import metrics as further
from probdet.evaluation.metrics.acceptance import acceptance
from probdet.evaluation.metrics.challenge_ap import challenge_ap
from probdet.evaluation.metrics.coco_ap import LIMIT, CocoEvaluation, is_crowded
from probdet.evaluation.metrics.scores import mean, score_matches
from probdet.evaluation.metrics.shift import against_familiar
from probdet.evaluation.protocols import PROTOCOLS
from probdet.evaluation.report import Details, Report, to_builtins
from probdet.evaluation.sections import caveats, probabilistic_sections
from probdet.files import PathLike
from probdet.structures import AlignedDetections, GroundTruth, Predictions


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
        score_threshold: by default, the one with the best F1 over all classes together.
        protocol: "default", or "harakeh2021" for comparing with published tables.
        metrics: further metrics by name, or ["all"].
        in_distribution: the same model's report on familiar images. It gives the default score
            threshold, and the `shift` section under `further`.
        images, class_map, keep_fitted: see `probdet.data.align`.
    """
    gt = read_ground_truth(gt, masks="pdq" in further.chosen(metrics))
    predictions = read_predictions(predictions)
    check_has_images(gt)
    return evaluate_aligned(
        align(gt, predictions, images, class_map, keep_fitted),
        predictions,
        score_threshold=score_threshold,
        protocol=protocol,
        metrics=metrics,
        in_distribution=in_distribution,
    )


def check_has_images(gt: GroundTruth) -> None:
    if not len(gt.images):
        raise InputError(f"{gt.source} lists no images.")


def evaluate_aligned(
    found: AlignedDetections,
    predictions: Predictions,
    *,
    score_threshold: float | None = None,
    protocol: str = "default",
    metrics: Sequence[str] = (),
    in_distribution: Report | None = None,
) -> Report:
    """As `evaluate`, for `predictions` that `align` has already joined to their ground truth."""
    check_choice("protocol", protocol, PROTOCOLS)
    if score_threshold is not None and not np.isfinite(score_threshold):
        raise InputError(f"The score threshold must be a number, not {score_threshold}.")
    rules, origin = PROTOCOLS[protocol], "given"
    limit = rules.detection_limit(found)
    coco = CocoEvaluation(found, limit)
    if score_threshold is None and in_distribution is not None:
        score_threshold, origin = in_distribution.score_threshold, "in-distribution"
    elif score_threshold is None:
        score_threshold = rules.threshold(found, coco)
        origin = "no detection is correct" if score_threshold is None else rules.threshold_origin
    kept = found if score_threshold is None else found[rules.confidence(found) >= score_threshold]
    matches, missed = rules.match(kept)
    scores = score_matches(kept, matches, rules.class_scores, rules.jitter)
    details = Details(found, kept, matches, scores, missed)

    ap, class_ap = coco.summary(), {"AP": coco.per_class()}
    if found.gt.rules.challenge_ap:
        class_ap["challenge_AP"] = values = challenge_ap(found)
        ap = {"challenge_AP": mean(values[~np.isnan(values)]), **ap}
    sections: dict[str, Any] = {
        "protocol": protocol,
        "model": predictions.metadata.model,
        "images": len(found.gt.images),
        "ap": ap,
        "score_threshold": score_threshold,
        "score_threshold_origin": origin,
        **_describe_regions(predictions),
        **probabilistic_sections(details, class_ap),
        **caveats(details, predictions),
    }
    sections["further"], notes = further.compute(further.chosen(metrics), found, kept)
    sections["notes"] += _notes_on_ap(found, limit) + notes
    if "certificate" in predictions.metadata.applied and "accepted" in predictions.extras:
        sections["further"]["certificate"] = acceptance(found, predictions)
    if in_distribution is not None:
        sections["further"]["shift"] = against_familiar(details, in_distribution.details)
    return Report(**to_builtins(sections), details=details)


def _describe_regions(predictions: Predictions) -> dict[str, Any]:
    """Return the report's fields that say which regions its coverage and widths are of."""
    distribution = predictions.distribution
    if distribution is None:
        return {"family": None, "region_radii": GAUSSIAN_RADII, "regions_calibrated": False}
    nominal_radii = GAUSSIAN_RADII if isinstance(distribution, Gaussian) else None
    return {
        "family": predictions.metadata.family,
        "region_radii": distribution.radii or nominal_radii,
        "regions_calibrated": distribution.calibrated,
    }


def _notes_on_ap(detections: AlignedDetections, limit: int) -> list[str]:
    notes = []
    if is_crowded(detections.gt):
        consequence = (
            "so no detection is left out of AP or of AR100, where COCO's own tools count"
            if limit >= len(detections)
            else "which lowers AP: this protocol, unlike the default, counts"
        )
        notes.append(
            f"An image has more than {LIMIT} objects of one class, {consequence} only the best "
            f"{LIMIT} of a class in an image."
        )
    if detections.gt.rules.verified_labels_missing:
        notes.append(
            "challenge_AP is null, since no verified image-level labels of this release were "
            "found; give them as `labels`. Without them a detection is scored only in images "
            "with a box of its class, so AP and the count of false positives flatter the model."
        )
    return notes
