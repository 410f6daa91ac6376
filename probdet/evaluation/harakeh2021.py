"""The rules of Harakeh and Waslander's 2021 code, faults included, for comparing with tables."""

import numpy as np

from probdet.evaluation.matching.partitions import (
    DUPLICATE,
    FALSE_POSITIVE,
    LEFT_OUT,
    LOCALIZATION_ERROR,
    MIN_IOU,
    TAUS,
    TRUE_POSITIVE,
    Matches,
)
from probdet.evaluation.metrics.coco_ap import CocoEvaluation
from probdet.evaluation.metrics.scores import Scores, proper_class_scores
from probdet.structures import AlignedDetections
from probdet.structures.overlaps import first_of_each, overlapping


def match(found: AlignedDetections) -> tuple[Matches, np.ndarray]:
    """A detection may have several rows, since its object changes with tau."""
    gt = found.gt  # crowd regions count as ordinary objects
    detection, obj, iou = overlapping(found.mean, found.image, gt.box, gt.image, MIN_IOU)
    # The largest entry of the class vector, even if that is the background's.
    peak = (found.score if found.probs is None else found.probs.max(1))[detection]
    partition = np.full((len(iou), len(TAUS)), LEFT_OUT, np.int8)

    loose = np.flatnonzero(iou < 0.5)
    loose = loose[first_of_each(detection[loose], -iou[loose], obj[loose])]
    for column, tau in enumerate(TAUS):
        rows = np.flatnonzero(iou >= tau)
        rows = rows[first_of_each(detection[rows], obj[rows])]  # the earliest object takes it
        partition[rows, column] = DUPLICATE
        partition[rows[first_of_each(obj[rows], -peak[rows])], column] = TRUE_POSITIVE
        partition[loose[~np.isin(detection[loose], detection[rows])], column] = LOCALIZATION_ERROR

    alone = np.setdiff1d(np.arange(len(found)), detection)
    codes = np.full((len(alone), len(TAUS)), FALSE_POSITIVE, np.int8)
    false = Matches(alone, np.full(len(alone), -1), np.zeros(len(alone)), codes)
    paired = Matches(detection, obj, iou, partition)[(partition != LEFT_OUT).any(1)]
    missed = np.isin(gt.image, found.image)
    missed[obj[partition[:, 0] != LEFT_OUT]] = False
    return Matches.concatenate([paired, false]), missed


def confidence(found: AlignedDetections) -> np.ndarray:
    """What the threshold applies to: the largest foreground probability."""
    return found.score if found.probs is None else found.probs[:, : len(found.gt.classes)].max(1)


def class_scores(probs: np.ndarray, label: np.ndarray, softmax: bool) -> Scores:
    """Sigmoids are scored on one probability, the label's or 1 - the largest. It is not proper."""
    if softmax:
        return proper_class_scores(probs, label, softmax)
    p = np.column_stack([probs, 1 - probs.max(1).astype(float)])[np.arange(len(probs)), label]
    return {"cls_nll": -np.log(p.clip(min=1e-12)), "cls_brier": 2 * (1 - p) ** 2}


def threshold(coco: CocoEvaluation) -> float | None:
    """The mean of each class's score of best F1. Classes without ground truth enter it as -1."""
    per_class = coco.best_f1_scores()
    used = per_class[per_class != 0]
    return round(float(used.mean()), 4) if len(used) else None
