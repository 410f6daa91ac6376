"""Which detections are correct, by COCO's greedy matching in order of score."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from probdet.data import Aligned
from probdet.data.boxes import share_inside
from probdet.data.hierarchy import is_verified, with_ancestors
from probdet.evaluation.coco_ap import LIMIT, run_coco
from probdet.evaluation.matching import best_of_class

_ROUNDING = 1e-6


class Verdicts(NamedTuple):
    """For each detection: whether it counts (is not ignored), is a true positive, and its IoU."""

    counts: np.ndarray
    correct: np.ndarray
    iou: np.ndarray


def verdicts_at(found: Aligned, taus: Sequence[float], limit: int = LIMIT) -> Iterator[Verdicts]:
    """At each IoU threshold. Only the best `limit` detections of a class in an image count."""
    verified = is_verified(found.gt, found.image, found.label)
    # Most detections lie too little inside any object to match it, and need no matching.
    inside = best_of_class(found, with_ancestors(found.gt), share_inside)[1]
    beyond_limit = np.bincount(found.image)[found.image] > limit
    contested = verified & ((inside >= min(taus) - _ROUNDING) | beyond_limit)
    contestants = np.flatnonzero(contested)
    coco = run_coco(found, contestants, taus, limit)
    for tau in taus:
        table = coco.per_instance(tau)[0]
        rows, hit = contestants[table["dt_id"] - 1], ~table["ignore"] & (table["gt_id"] >= 0)
        result = Verdicts(verified & ~contested, np.zeros(len(found), bool), np.zeros(len(found)))
        result.counts[rows], result.correct[rows] = ~table["ignore"], hit
        result.iou[rows[hit]] = table["iou"][hit]
        yield result


def verdicts(found: Aligned, priority: np.ndarray) -> Verdicts:
    """At an IoU of 0.5, when detections are accepted by descending `priority` with no limit.

    A detection's verdict then does not depend on how many after it are accepted.
    """
    return next(verdicts_at(found.replace(score=priority), [0.5], limit=max(len(found), 1)))
