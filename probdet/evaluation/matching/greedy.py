"""Which detections are correct, by COCO's greedy matching: the one definition of "correct".

Detections take turns, best first. Each takes the free object of its image and class that it
overlaps most, if their IoU reaches a threshold. Failing that, one that lies in a crowd region is
ignored. On Open Images, an object also stands for each ancestor of its class.

Shapes: N detections, M objects and regions, P claims, T IoU thresholds. The C contestants are the
detections that have a claim, which are few: all others are false positives at every threshold.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from probdet.structures import AlignedDetections, GroundTruth
from probdet.structures.boxes import exact_area, intersection
from probdet.structures.columns import Columns, is_among
from probdet.structures.hierarchy import (
    class_keys,
    count_by_class,
    is_verified,
    objects_sought,
    with_unboxed_regions,
)
from probdet.structures.ordering import inverse_order, sort_order
from probdet.structures.overlaps import nearby_pairs

_ROUNDS = 6  # which settle nearly all claims; a long chain of rivals is then taken in turn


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


@dataclass(frozen=True, eq=False)
class Claims(Columns):
    """Pairs of a detection and an object or a crowd region of its image and class.

    Attributes:
        turn: (P,) the detection's place among the contestants, best first.
        object: (P,) the row of the object or the region.
        iou: (P,) for a region, the share of the detection that lies in it.
    """

    turn: np.ndarray
    object: np.ndarray
    iou: np.ndarray


class GreedyMatching:
    """The matching of all detections at several IoU thresholds.

    Their number is not limited, since a verdict does not depend on the detections that follow.

    Args:
        priority: (N,), such as the scores. Detections take turns in descending order of it.
        taus: the IoU thresholds, above 0.

    Attributes:
        objects: the M objects and crowd regions that claims refer to.
        verified: (N,) whether each detection's class is scored in its image.
        contestants: (C,) rows of the detections, in their turns.
        claims: by turn, and then as the detection prefers them: objects before regions, and by IoU.
    """

    def __init__(
        self, detections: AlignedDetections, priority: np.ndarray, taus: Sequence[float]
    ) -> None:
        gt, image, label = detections.gt, detections.image, detections.label
        self.taus, self.verified = taus, is_verified(gt, image, label)
        self.objects = with_unboxed_regions(objects_sought(gt, image, label))
        claimant, claimed, overlap = _overlaps(detections, self.objects, min(taus))
        is_new = np.diff(claimant, prepend=-1) != 0
        turns = sort_order(-priority[claimant[is_new]])
        self.contestants = claimant[is_new][turns]
        turn = inverse_order(turns)[np.cumsum(is_new) - 1]
        # COCO gives a tie to the later object.
        order = sort_order(turn, self.objects.crowd[claimed], -overlap, -claimed)
        self.claims = Claims(turn[order], claimed[order], overlap[order])
        self._granted = np.full((len(taus), len(turns)), -1, np.int32)
        self._settle(np.arange(len(order)), self._granted)

    def granted_claims(self, last_resort: np.ndarray) -> np.ndarray:
        """Return (T, C): the row of `claims` that each contestant gets, or -1.

        Args:
            last_resort: (M,) the regions, and the objects that a detection takes only if it can
                have no other, such as those outside a size range.
        """
        turn, claimed = self.claims.turn, self.claims.object
        is_last = last_resort[claimed]
        # Only where some detection's preferences change can anything in its image and class.
        is_overtaken = (turn[1:] == turn[:-1]) & ~self._keeps_order(is_last)
        group = class_keys(self.objects, self.objects.image, self.objects.label)[claimed]
        rows = np.flatnonzero(is_among(group, group[1:][is_overtaken]))
        overlap = self.claims.iou[rows]
        rows = rows[sort_order(turn[rows], is_last[rows], -overlap, -claimed[rows])]
        granted = self._granted.copy()
        granted[:, turn[rows]] = -1
        self._settle(rows, granted)
        return granted

    def _keeps_order(self, is_last: np.ndarray) -> np.ndarray:
        """Return (P - 1,): whether each claim surely still ranks above the next one."""
        is_region = self.objects.crowd[self.claims.object]
        same_rank = (is_last[:-1] == is_last[1:]) & (is_region[:-1] == is_region[1:])
        return same_rank | (~is_last[:-1] & is_last[1:])

    def _settle(self, rows: np.ndarray, granted: np.ndarray) -> None:
        """Enter into `granted` the outcome among these `rows` of the claims, which are in order."""
        turn, claimed = self.claims.turn, self.claims.object
        # A region has room for all, as if each claim were on a region of its own.
        own_region = len(self.objects) + np.arange(len(claimed))
        prize = np.where(self.objects.crowd[claimed], own_region, claimed)
        for tau, at_tau in zip(self.taus, granted, strict=True):
            eligible = rows[self.claims.iou[rows] >= tau]
            won = eligible[_take_in_turn(turn[eligible], prize[eligible])]
            at_tau[turn[won]] = won

    def verdicts(self, tau_index: int = 0) -> GreedyMatches:
        """Return the verdicts on all detections at one of the thresholds."""
        granted = self._granted[tau_index]
        rows, claims = self.contestants[granted >= 0], self.claims[granted[granted >= 0]]
        in_region = self.objects.crowd[claims.object]
        not_ignored, iou = self.verified.copy(), np.zeros(len(self.verified))
        not_ignored[rows[in_region]], iou[rows[~in_region]] = False, claims.iou[~in_region]
        return GreedyMatches(not_ignored, iou > 0, iou)


def _overlaps(
    detections: AlignedDetections, objects: GroundTruth, least: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the detection, in ascending order, the object and the overlap of each claim."""
    group = class_keys(objects, detections.image, detections.label)
    object_group = class_keys(objects, objects.image, objects.label)
    rows = np.flatnonzero(is_among(group, object_group))
    boxes = detections.mean.take(rows, 0)
    box_area, object_area = exact_area(boxes), exact_area(objects.box)
    blocks = [(rows[:0], rows[:0], np.zeros(0))]
    for i, j in nearby_pairs(boxes, group[rows], objects.box, object_group):
        shared = intersection(boxes.take(i, 0), objects.box.take(j, 0))
        whole = np.where(objects.crowd[j], box_area[i], box_area[i] + object_area[j] - shared)
        overlap = shared / whole.clip(min=1e-300)
        enough = np.flatnonzero(overlap >= least)
        blocks.append((rows[i[enough]], j[enough], overlap[enough]))
    claimant, claimed, overlap = map(np.concatenate, zip(*blocks, strict=True))
    return claimant, claimed, overlap


def _take_in_turn(turn: np.ndarray, prize: np.ndarray) -> np.ndarray:
    """Go through claims in order, granting each whose detection and prize are both still free.

    A claim that is the first left of both its detection and its prize is sure to be granted, so
    each round grants all such claims at once.

    Returns:
        The indices of the granted claims.
    """
    is_served = np.zeros(turn.max(initial=0) + 1, bool)
    is_taken = np.zeros(prize.max(initial=0) + 1, bool)
    first_claim = np.empty(len(is_taken), np.int64)
    claim, granted = np.arange(len(turn)), []
    for _ in range(_ROUNDS):
        first_claim[prize] = np.iinfo(np.int64).max
        np.minimum.at(first_claim, prize, claim)
        is_sure = first_claim[prize] == claim
        is_sure[1:] &= turn[1:] != turn[:-1]
        sure = np.flatnonzero(is_sure)
        granted.append(claim[sure])
        is_served[turn[sure]] = is_taken[prize[sure]] = True
        left = np.flatnonzero(~(is_served[turn] | is_taken[prize]))
        if not len(left):
            return np.concatenate(granted)
        claim, turn, prize = claim[left], turn[left], prize[left]

    claim_on, last_served = dict[int, int](), -1
    for row, detection, wanted in zip(claim.tolist(), turn.tolist(), prize.tolist(), strict=True):
        if detection != last_served and wanted not in claim_on:
            claim_on[wanted], last_served = row, detection
    return np.concatenate([*granted, list(claim_on.values())])


def match_greedily(detections: AlignedDetections, priority: np.ndarray) -> GreedyMatches:
    """Return the verdicts at an IoU of 0.5, where detections go by descending `priority` (N,)."""
    return GreedyMatching(detections, priority, [0.5]).verdicts()


def match_at_any_overlap(detections: AlignedDetections) -> GreedyMatches:
    """Return the verdicts by score at an IoU threshold of 0.

    A detection that overlaps no free object then takes the last free one of its image and class.
    Such claims are not listed, since every pair would be one.
    """
    matching = GreedyMatching(detections, detections.score, [np.finfo(float).tiny])
    objects, group = matching.objects, class_keys(detections.gt, detections.image, detections.label)
    object_group = class_keys(objects, objects.image, objects.label)
    free: dict[int, dict[int, None]] = defaultdict(dict)  # each group's objects, in order
    for row in np.flatnonzero(~objects.crowd).tolist():
        free[object_group[row]][row] = None
    claims = matching.claims
    bounds = claims.turn.searchsorted(np.arange(len(matching.contestants) + 1)).tolist()
    claims_of = dict(zip(matching.contestants.tolist(), pairwise(bounds), strict=True))

    correct, iou = np.zeros(len(detections), bool), np.zeros(len(detections))
    claimed = claims.object.tolist()
    for row in sort_order(-detections.score).tolist():
        if available := free.get(group[row]):
            correct[row] = True
            for claim in range(*claims_of.get(row, (0, 0))):
                if claimed[claim] in available:
                    del available[claimed[claim]]
                    iou[row] = claims.iou[claim]
                    break
            else:
                available.popitem()
    in_region = ~correct & is_among(group, object_group[objects.crowd])
    return GreedyMatches(matching.verified & ~in_region, correct, iou)


def best_f1_threshold(
    gt: GroundTruth, score: np.ndarray, not_ignored: np.ndarray, correct: np.ndarray
) -> float | None:
    """Return the highest score s at which keeping the scores >= s gives the greatest F1.

    Classes are pooled. The masks (N,) are the verdicts by `score`. None means that none is correct.
    """
    hits = np.sort(score[correct])
    if not len(hits):
        return None
    # F1 only falls between one hit and the next, so the best threshold is a hit's score.
    counted = np.sort(score[not_ignored & (score >= hits[0])])
    true_positives, kept = (len(each) - each.searchsorted(hits) for each in (hits, counted))
    objects = count_by_class(gt, ~gt.crowd).sum()
    return float(hits[::-1][(2 * true_positives / (kept + objects))[::-1].argmax()])
