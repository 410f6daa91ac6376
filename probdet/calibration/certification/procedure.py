"""Making a certificate: split the images, choose the classes, and test precision and coverage."""

from typing import Any

import numpy as np
from msgspec import UNSET

from probdet.calibration.certification import precision
from probdet.calibration.certification.certificate import Certificate
from probdet.calibration.certification.intervals import Intervals, Scale
from probdet.calibration.certification.precision import CertifiedRule, Outcomes
from probdet.calibration.certification.rule import Order, priority, rank_in_image
from probdet.calibration.certification.statement import how_many_more, in_words, refusal
from probdet.calibration.certification.units import Units
from probdet.calibration.drift import DriftReference
from probdet.data import align, read_ground_truth, read_predictions
from probdet.errors import InputError
from probdet.evaluation.matching.greedy import match_greedily
from probdet.evaluation.matching.partitions import matches_on_objects
from probdet.files import PathLike
from probdet.structures import AlignedDetections, GroundTruth, Predictions
from probdet.structures.class_alignment import model_classes
from probdet.structures.columns import positions
from probdet.structures.corrections import (
    recorded_corrections,
)
from probdet.structures.fitted_images import calibration_images, refuse_fitted

_FEWEST_UNITS = 10


def certify(
    gt: PathLike | GroundTruth,
    predictions: PathLike | Predictions,
    target_precision: float | None = None,
    confidence: float = 0.9,
    coverage: float = 0.9,
    *,
    max_accepted: int | None = None,
    sequence_pattern: str | None = None,
    seed: int = 0,
    **alignment: Any,
) -> Certificate:
    """Find which detections to accept so that their pooled precision is guaranteed.

    Args:
        gt: annotations of images that the detector was not trained on.
        predictions: the detector's results on them.
        target_precision: the share of accepted detections that must be correct. With None, the
            certificate states the precision that these images can guarantee.
        confidence: with which each claim holds, that on precision and that on coverage.
        coverage: the share of true boxes that must lie inside their intervals.
        max_accepted: the most detections to accept in an image. By default it is chosen to suit
            the data.
        sequence_pattern: a regular expression. Images whose file names give the same match, or
            the same first group, count as one sequence. It replaces the sequences that the
            annotations name.
        seed: of the split into a design set and a test set. Trying several voids the guarantee.
        alignment: how to join the two, such as `class_map` or `box_format`, as for `evaluate`.

    Returns:
        The certificate, to `print`, `save` or `apply`.

    Raises:
        InputError: if the data cannot support the claim, with about how many images would.
    """
    _check_arguments(target_precision, confidence, coverage, max_accepted)
    gt, predictions = read_ground_truth(gt), read_predictions(predictions, defer_vectors=True)
    detections = align(gt, predictions, **alignment)
    predictions = detections.predictions  # with any corrections of boxes, classes and scores
    refuse_fitted(detections.gt.images, predictions, "certify")
    units = Units.split(detections.gt.images, sequence_pattern, seed)
    if units.count < _FEWEST_UNITS:
        advice = f"It takes at least {_FEWEST_UNITS} {units.noun}, and far more for a high one."
        raise refusal(units, target_precision, confidence, advice)

    reference = DriftReference.of(detections, sequence_pattern)

    # What a calibration learned from these very images cannot be tested on them. The order of
    # scores is safe, since calibration does not change it.
    calibrated_here = bool(calibration_images(detections.gt.images, predictions).any())
    has_hardness = "hardness" in predictions.extras and not calibrated_here
    order: Order = "hardness" if has_hardness else "score"
    # Class vectors play no part here, and are slow to slice.
    predictions = predictions.replace(probs=None)
    priorities = priority(predictions, order)[detections.row]
    detections = detections.replace(score=priorities, probs=None)

    category_ids = _classes_to_test(detections, predictions, units)
    if not len(category_ids):
        advice = (
            f"No detection is correct in the {units.design_count} {units.noun} on which the rule "
            "is chosen. Check that the files belong together, or use more."
        )
        raise refusal(units, target_precision, confidence, advice)
    detections = detections[positions(predictions.category_id[detections.row], category_ids) >= 0]
    ranks = rank_in_image(detections.image, detections.score)
    rule, guaranteed, candidates = _certify_precision(
        _outcomes(detections, ranks, units), units, target_precision, confidence, max_accepted
    )

    accepted = detections[rule.accepts(detections.score, ranks)]
    matches = matches_on_objects(accepted)
    intervals = Intervals.certify(
        predictions[accepted.row[matches.detection]],
        accepted.gt.box[matches.object],
        units.of_image[accepted.image[matches.detection]],
        units,
        cap=rule.cap,
        coverage=coverage,
        scale="size" if calibrated_here else _interval_scale(predictions),
        # The same test set chose the rule, so the claim must hold for every candidate at once.
        delta=(1 - confidence) / candidates,
    )
    design_images = int(units.is_design_image.sum())
    certificate = Certificate(
        model=predictions.metadata.model,
        corrections=recorded_corrections(predictions) or UNSET,
        statement=[],
        target_precision=guaranteed,
        confidence=confidence,
        order=order,
        threshold=rule.threshold if order == "score" else -rule.threshold,
        cap=rule.cap,
        images={"design": design_images, "test": len(units.of_image) - design_images},
        intervals=intervals,
        category_ids=category_ids.tolist(),
        reference=reference,
    )
    classes = model_classes(gt, predictions)
    untested = np.array(classes.names)[positions(classes.id_column, category_ids) < 0].tolist()
    certificate.statement.extend(in_words(certificate, units, untested, calibrated_here))
    certificate.statement.extend(detections.notes)
    return certificate


def _check_arguments(
    target_precision: float | None, confidence: float, coverage: float, max_accepted: int | None
) -> None:
    shares = {"target_precision": target_precision, "confidence": confidence, "coverage": coverage}
    for name, share in shares.items():
        if share is not None and not 0 < share < 1:
            raise InputError(f"`{name}` must lie between 0 and 1, but is {share:g}.")
    if max_accepted is not None and max_accepted < 1:
        raise InputError("`max_accepted` must be at least 1.")


def _interval_scale(predictions: Predictions) -> Scale:
    distribution, sigma = predictions.distribution, predictions.sigma
    if distribution is not None and distribution.calibrated:
        return "distribution"
    return "sigma" if sigma is not None and sigma.any() else "size"


def _classes_to_test(
    detections: AlignedDetections, predictions: Predictions, units: Units
) -> np.ndarray:
    """Return the model's category ids that have a correct detection in the design set.

    The test set must have no say: among many rare classes, keeping those that happened to be
    correct there would pass a precision that new images do not reach.
    """
    design = detections[units.is_design_image[detections.image]]
    return np.unique(
        predictions.category_id[design.row[match_greedily(design, design.score).correct]]
    )


def _outcomes(detections: AlignedDetections, ranks: np.ndarray, units: Units) -> Outcomes:
    # Matching in the order of acceptance gives each detection one verdict under every rule.
    not_ignored, correct, _ = match_greedily(detections, -ranks.astype(float))
    return Outcomes(units.of_image[detections.image], detections.score, ranks, correct)[not_ignored]


def _certify_precision(
    outcomes: Outcomes, units: Units, target: float | None, confidence: float, cap: int | None
) -> CertifiedRule:
    delta = 1 - confidence
    if target is None:
        if certified := precision.certify_highest(outcomes, units, delta, cap):
            return certified
        raise refusal(units, target, confidence, f"Use more {units.noun}.")
    if certified := precision.certify_target(outcomes, units, target, delta, cap):
        return certified
    needed = precision.units_needed(outcomes, units, target, delta, cap)
    raise refusal(units, target, confidence, how_many_more(units, needed))
