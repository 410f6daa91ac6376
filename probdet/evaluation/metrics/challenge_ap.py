"""The Open Images challenge's average precision."""

from typing import NamedTuple

import numpy as np

from probdet.evaluation.matching.partitions import best_of_class, rank_by_class
from probdet.structures import AlignedDetections
from probdet.structures.boxes import iou, share_inside
from probdet.structures.hierarchy import is_verified, with_ancestors
from probdet.structures.overlaps import first_of_each


class ChallengeVerdicts(NamedTuple):
    counts: np.ndarray  # (N,) whether each detection is scored at all
    correct: np.ndarray  # (N,)


def challenge_verdicts(found: AlignedDetections) -> ChallengeVerdicts:
    gt = with_ancestors(found.gt)
    correct = np.zeros(len(found), bool)

    def credit_best(rows: np.ndarray, target: np.ndarray) -> None:
        correct[rows[first_of_each(target[rows], -found.score[rows])]] = True

    # A detection looks only at its best box, and never falls back to a second.
    box, overlap = best_of_class(found, gt[~gt.crowd], iou)
    credit_best(np.flatnonzero(overlap >= 0.5), box)
    # A group absorbs what is left, and counts once, at its best score.
    group, inside = best_of_class(found, gt[gt.crowd], share_inside)
    absorbed = ~correct & (inside >= 0.5)
    credit_best(np.flatnonzero(absorbed), group)
    counts = is_verified(found.gt, found.image, found.label) & (correct | ~absorbed)
    return ChallengeVerdicts(counts, correct)


def challenge_ap(found: AlignedDetections) -> np.ndarray:
    """(K,) the area under each class's precision envelope, or NaN without objects.

    All are NaN without the verified labels, which are what makes most false positives count.
    """
    classes = len(found.gt.classes)
    if found.gt.rules.verified_labels_missing:
        return np.full(classes, np.nan)
    counts, correct = challenge_verdicts(found)
    objects = np.bincount(with_ancestors(found.gt).label, minlength=classes)
    areas = []
    for rows in rank_by_class(found, found.row):
        rank = np.flatnonzero(correct[rows[counts[rows]]]) + 1
        precision = np.arange(1, len(rank) + 1) / rank
        areas.append(np.maximum.accumulate(precision[::-1]).sum())
    return np.array(areas) / np.where(objects, objects, np.nan)
