"""Which detections are correct, by COCO's greedy matching in order of score."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from probdet.evaluation.matching.partitions import best_of_class
from probdet.evaluation.metrics.coco_ap import detection_limit, objects_to_find, run_coco
from probdet.structures import AlignedDetections
from probdet.structures.boxes import share_inside
from probdet.structures.hierarchy import is_verified, with_ancestors

_ROUNDING = 1e-6


class GreedyMatches(NamedTuple):
    """For each detection: whether it counts (is not ignored), is a true positive, and its IoU."""

    not_ignored: np.ndarray
    correct: np.ndarray
    iou: np.ndarray


def match_greedily_at(
    found: AlignedDetections, taus: Sequence[float], limit: int | None = None
) -> Iterator[GreedyMatches]:
    """Yield the verdicts at each IoU threshold.

    Only the best `limit` detections of a class in an image count; by default, as many as in AP.
    """
    limit = limit or detection_limit(found)
    verified = is_verified(found.gt, found.image, found.label)
    # Most detections lie too little inside any object to match it, and need no matching.
    inside = best_of_class(found, with_ancestors(found.gt), share_inside)[1]
    beyond_limit = np.bincount(found.image)[found.image] > limit
    contested = verified & ((inside >= min(taus) - _ROUNDING) | beyond_limit)
    contestants = np.flatnonzero(contested)
    coco = run_coco(found, contestants, limit, taus)
    for tau in taus:
        table = coco.per_instance(tau)[0]
        rows, hit = contestants[table["dt_id"] - 1], ~table["ignore"] & (table["gt_id"] >= 0)
        result = GreedyMatches(
            verified & ~contested, np.zeros(len(found), bool), np.zeros(len(found))
        )
        result.not_ignored[rows], result.correct[rows] = ~table["ignore"], hit
        result.iou[rows[hit]] = table["iou"][hit]
        yield result


def match_greedily(found: AlignedDetections, priority: np.ndarray) -> GreedyMatches:
    """At an IoU of 0.5, when detections are accepted by descending `priority` with no limit.

    A detection's verdict then does not depend on how many after it are accepted.
    """
    return next(match_greedily_at(found.replace(score=priority), [0.5], limit=max(len(found), 1)))


def best_f1_threshold(detections: AlignedDetections) -> float | None:
    """Return the highest score s at which keeping the scores >= s gives the greatest F1.

    Classes are pooled, and matched at an IoU of 0.5. None means that no detection is correct.
    """
    counts, correct, _ = match_greedily(detections, detections.score)
    if not correct.any():
        return None
    ranked = np.flatnonzero(counts)[np.argsort(-detections.score[counts])]
    score, objects = detections.score[ranked], len(objects_to_find(detections.gt))
    f1 = 2 * np.cumsum(correct[ranked]) / (np.arange(1, len(ranked) + 1) + objects)
    last_of_its_score = np.append(score[1:] != score[:-1], True)
    return float(score[last_of_its_score][f1[last_of_its_score].argmax()])
