"""The evaluator, which turns ground truth and predictions into a report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probdet.data import align, read_ground_truth, read_predictions
from probdet.errors import InputError, check_choice
from probdet.evaluation import metrics as optional_metrics
from probdet.evaluation import sections
from probdet.evaluation.matching.greedy import GreedyMatching
from probdet.evaluation.matching.ranking import rank_for_ap
from probdet.evaluation.metrics.challenge_ap import challenge_ap
from probdet.evaluation.metrics.coco_ap import COCO_TAUS, CocoEvaluation
from probdet.evaluation.metrics.scores import mean, score_matches
from probdet.evaluation.metrics.shift import against_familiar
from probdet.evaluation.protocols import PROTOCOLS
from probdet.evaluation.report import Details, Report, to_builtins
from probdet.files import PathLike
from probdet.structures import AlignedDetections, GroundTruth, Predictions
from probdet.structures.corrections import check_score_threshold
from probdet.threads import in_background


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
    box_format: str | None = None,
    class_shift: int | None = None,
    class_ids: str | Mapping[int, int | str] | None = None,
    score_scale: float | None = None,
    join_by_id: bool = False,
    gt_box_format: str | None = None,
    crowds: str | None = None,
    scored_gt: bool = False,
) -> Report:
    """Score any detector's predictions: AP, proper scores, coverage and calibration errors.

    Args:
        gt: the annotations, or their file.
        predictions: the detections, or their file. Scores that they do not allow, such as box
            scores without a covariance, are None, and a note says why.
        score_threshold: detections below it count only for AP, oLRP and PMB-NLL. By default it is
            the threshold with the best F1 over all classes together.
        protocol: "default", or "harakeh2021" for comparing with published tables.
        metrics: any of "olrp", "laece", "pdq" and "pmb_nll", or "all". They appear under `further`.
        in_distribution: the same model's report on familiar images. It gives the default score
            threshold, and the `shift` section under `further`.
        images: the image folder, for sizes that neither file has.
        class_map: the ground truth's name for each class that the model names otherwise.
        keep_fitted: whether to score images that the model records having been fitted on.
        box_format, class_shift, class_ids, score_scale, join_by_id: for results that depart from
            their format; see `probdet.data.correct_predictions`. A refusal names the one to give.
        gt_box_format, crowds, scored_gt: the same for annotations; see `read_ground_truth`.

    Returns:
        The report. Printing it shows its tables.

    Example:
        >>> report = probdet.evaluate("test.json", "test.parquet")  # doctest: +SKIP
        >>> report.ap["AP"], report.matched["coverage_90"]  # doctest: +SKIP
    """
    masks = "pdq" in optional_metrics.canonical_names(metrics)
    gt = read_ground_truth(
        gt, masks, gt_box_format=gt_box_format, crowds=crowds, scored_gt=scored_gt
    )
    predictions = read_predictions(predictions, defer_vectors=True)
    check_has_images(gt)
    detections = align(
        gt,
        predictions,
        images,
        class_map,
        keep_fitted,
        box_format=box_format,
        class_shift=class_shift,
        class_ids=class_ids,
        score_scale=score_scale,
        join_by_id=join_by_id,
    )
    return evaluate_aligned(
        detections,
        detections.predictions,
        score_threshold=score_threshold,
        protocol=protocol,
        metrics=metrics,
        in_distribution=in_distribution,
    )


def check_has_images(gt: GroundTruth) -> None:
    """Raise an InputError if the ground truth lists no images."""
    if not len(gt.images):
        raise InputError(f"{gt.source} lists no images.")


def evaluate_aligned(
    detections: AlignedDetections,
    predictions: Predictions,
    *,
    score_threshold: float | None = None,
    protocol: str = "default",
    metrics: Sequence[str] = (),
    in_distribution: Report | None = None,
) -> Report:
    """Return the report of `evaluate`, for `predictions` already aligned as `detections`."""
    check_choice("protocol", protocol, PROTOCOLS)
    if score_threshold is not None and not np.isfinite(score_threshold):
        raise InputError(f"The score threshold must be a number, not {score_threshold}.")
    check_score_threshold(detections.predictions, score_threshold)
    rules = PROTOCOLS[protocol]
    limit = rules.detection_limit(detections)
    ranking = in_background(lambda: rank_for_ap(detections, limit))
    matching = GreedyMatching(detections, detections.score, COCO_TAUS)
    coco = in_background(lambda: CocoEvaluation(detections, matching, ranking.result(), limit))

    if score_threshold is not None:
        origin = "given"
    elif in_distribution is not None:
        score_threshold, origin = in_distribution.score_threshold, "in-distribution"
    else:
        score_threshold = rules.threshold(detections, matching.verdicts(), coco)
        origin = "no detection is correct" if score_threshold is None else rules.threshold_origin
    kept = detections
    if score_threshold is not None:
        kept = detections[rules.confidence(detections) >= score_threshold]
    kept = kept.loaded()

    matches, missed = rules.match(kept)
    scores = score_matches(kept, matches, rules.class_scores, rules.jitter)
    details = Details(detections, kept, matches, scores, missed)

    names = optional_metrics.canonical_names(metrics)
    further, metric_notes = optional_metrics.compute(names, detections, kept)
    if "certificate" in predictions.metadata.applied and "accepted" in predictions.extras:
        further["certificate"] = sections.certificate_section(detections, predictions)
    if in_distribution is not None:
        further["shift"] = against_familiar(details, in_distribution.details)

    calibration_errors = sections.calibration_errors(details)
    ap, class_ap = coco.result().summary(), {"AP": coco.result().per_class()}
    if detections.gt.rules.challenge_ap:
        per_class = challenge_ap(detections)
        class_ap["challenge_AP"] = per_class
        ap = {"challenge_AP": mean(per_class[~np.isnan(per_class)]), **ap}

    fields: dict[str, Any] = {
        "protocol": protocol,
        "model": predictions.metadata.model,
        "images": len(detections.gt.images),
        "ap": ap,
        "score_threshold": score_threshold,
        "score_threshold_origin": origin,
        "further": further,
        **sections.describe_regions(predictions),
        **sections.probabilistic_sections(details, class_ap, calibration_errors),
        **sections.caveats(details, predictions),
    }
    fields["notes"] += sections.notes_on_ap(detections, limit) + metric_notes
    return Report(
        **to_builtins(fields), details=details, matching=matching, ranking=ranking.result()
    )
