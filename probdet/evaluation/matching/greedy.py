"""Which detections are correct, by COCO's greedy matching in order of score."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from probdet.evaluation.matching.partitions import best_of_class
from probdet.evaluation.metrics.coco_ap import (
    coco_matches,
    counts_for_ap,
    detection_limit,
    objects_to_find,
    objects_to_match,
)
from probdet.structures import AlignedDetections
from probdet.structures.boxes import share_inside
from probdet.structures.hierarchy import is_verified
from probdet.structures.overlaps import overlapping

_ROUNDING = 1e-6
_TRIED_PER_OBJECT = 3  # detections among which the best threshold is looked for first


class GreedyMatches(NamedTuple):
    """COCO's verdict on each of N detections.

    Attributes:
        not_ignored: (N,) whether the detection counts, as either a true or a false positive.
        correct: (N,) whether it is a true positive.
        iou: (N,) a true positive's IoU with its object, and 0 for the others.
    """

    not_ignored: np.ndarray
    correct: np.ndarray
    iou: np.ndarray


def match_greedily_at(
    detections: AlignedDetections,
    taus: Sequence[float],
    limit: int | None = None,
    capped: bool = True,
) -> Iterator[GreedyMatches]:
    """Yield COCO's verdicts at each IoU threshold.

    Args:
        taus: the IoU thresholds.
        limit: how many detections of a class count in an image. By default, as many as in AP.
        capped: whether a dataset's cap on all detections of an image holds, as it does in AP.
    """
    limit = limit or detection_limit(detections)
    if capped:
        verified = counts_for_ap(detections)
    else:
        verified = is_verified(detections.gt, detections.image, detections.label)
    # Most detections lie too little inside any object to match it, and need no matching.
    targets = objects_to_match(detections.gt)
    inside = best_of_class(detections, targets, share_inside)[1]
    beyond_limit = np.bincount(detections.image)[detections.image] > limit
    contested = verified & ((inside >= min(taus) - _ROUNDING) | beyond_limit)
    contestants = np.flatnonzero(contested)
    for table in coco_matches(detections, contestants, targets, limit, taus):
        rows, hit = contestants[table["dt_id"] - 1], ~table["ignore"] & (table["gt_id"] >= 0)
        verdicts = GreedyMatches(
            verified & ~contested, np.zeros(len(detections), bool), np.zeros(len(detections))
        )
        verdicts.not_ignored[rows], verdicts.correct[rows] = ~table["ignore"], hit
        verdicts.iou[rows[hit]] = table["iou"][hit]
        yield verdicts


def match_greedily(detections: AlignedDetections, priority: np.ndarray) -> GreedyMatches:
    """Decide which detections are correct at an IoU of 0.5: the one definition of "correct".

    Their number is not limited, so a verdict does not depend on how many detections follow it.

    Args:
        priority: (N,), such as the scores. Detections claim objects in descending order of it.

    Returns:
        The verdicts, in the order of `detections`.
    """
    targets, count = objects_to_match(detections.gt), len(detections)
    objects, classes = targets[~targets.crowd], len(targets.classes)
    claimant, claimed, overlap = overlapping(
        detections.mean,
        detections.image * classes + detections.label,
        objects.box,
        objects.image * classes + objects.label,
        least=np.nextafter(0.5, 0),
    )
    verified = is_verified(detections.gt, detections.image, detections.label)
    # By priority, and each detection's best object first. COCO gives a tie to the later object.
    claims = np.lexsort((-claimed, -overlap, claimant, -priority[claimant]))
    claims = claims[verified[claimant[claims]]]
    iou_of: dict[int, float] = {}
    is_taken = [False] * len(objects)
    columns = (column[claims].tolist() for column in (claimant, claimed, overlap))
    for detection, object_row, value in zip(*columns, strict=True):
        if not is_taken[object_row] and detection not in iou_of:
            is_taken[object_row], iou_of[detection] = True, value

    iou = np.zeros(count)
    iou[list(iou_of)] = list(iou_of.values())
    unmatched, not_ignored = np.flatnonzero(iou == 0), verified.copy()
    leftovers = detections.replace(probs=None)[unmatched]
    not_ignored[unmatched] &= (
        best_of_class(leftovers, targets[targets.crowd], share_inside)[1] < 0.5
    )
    return GreedyMatches(not_ignored, iou > 0, iou)


def best_f1_threshold(detections: AlignedDetections) -> float | None:
    """Return the highest score s at which keeping the scores >= s gives the greatest F1.

    Classes are pooled, and matched at an IoU of 0.5. None means that no detection is correct.
    """
    objects = len(objects_to_find(detections.gt))
    # Weaker detections change no verdict of stronger ones, and most are far too weak to matter.
    tried = _TRIED_PER_OBJECT * objects
    if 0 < 2 * tried < len(detections):
        least = np.partition(detections.score, -tried)[-tried]
        best = _best_f1(detections.replace(probs=None)[detections.score >= least], objects)
        if best.f1 >= best.limit_with_more:
            return best.threshold
    return _best_f1(detections, objects).threshold


class _BestF1(NamedTuple):
    """The best F1 among some detections, and the most that adding weaker ones could make it."""

    threshold: float | None
    f1: float
    limit_with_more: float


def _best_f1(detections: AlignedDetections, objects: int) -> _BestF1:
    not_ignored, correct, _ = match_greedily(detections, detections.score)
    if not correct.any():
        return _BestF1(None, 0, 1)
    ranked = np.flatnonzero(not_ignored)[np.argsort(-detections.score[not_ignored])]
    score = detections.score[ranked]
    f1 = 2 * np.cumsum(correct[ranked]) / (np.arange(1, len(ranked) + 1) + objects)
    last_of_its_score = np.append(score[1:] != score[:-1], True)
    score, f1 = score[last_of_its_score], f1[last_of_its_score]
    # At best, weaker detections find all the other objects and add no false positive.
    false_positives = len(ranked) - correct.sum()
    limit_with_more = 2 * objects / (2 * objects + false_positives)
    return _BestF1(float(score[f1.argmax()]), f1.max(), limit_with_more)
