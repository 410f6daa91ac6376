"""How well scores predict quality: LaECE0 and LaACE0 (Kuzucu et al. 2024), and D-ECE."""

from typing import Any

import numpy as np

from probdet.evaluation.matching.greedy import match_greedily_at
from probdet.evaluation.metrics import Undefined
from probdet.evaluation.metrics.coco_ap import objects_to_find
from probdet.evaluation.metrics.scores import mean
from probdet.structures import AlignedDetections
from probdet.structures.columns import rows_by_group


def compute(everything: AlignedDetections, kept: AlignedDetections) -> dict[str, Any]:
    """Over the kept detections of classes that have objects. From 0, the best, to 1."""
    if ((kept.score < 0) | (kept.score > 1)).any():
        raise Undefined("it needs scores between 0 and 1")
    at_zero, at_half = match_greedily_at(kept, [0.0, 0.5])
    annotated, score = np.isin(kept.label, objects_to_find(kept.gt).label), kept.score
    used, counted = np.flatnonzero(at_zero.not_ignored & annotated), at_half.not_ignored & annotated
    classes = [
        used[rows] for rows in rows_by_group(kept.label[used], len(kept.gt.classes)) if len(rows)
    ]
    section = {
        "laece0": mean([binned_error(score[rows], at_zero.iou[rows], 25) for rows in classes]),
        "laace0": mean([abs(score[rows] - at_zero.iou[rows]).mean() for rows in classes]),
        "dece": binned_error(score[counted], at_half.correct[counted], 10),
    }
    return {"laece": section}


def binned_error(score: np.ndarray, target: np.ndarray, bins: int) -> float:
    """|mean score - mean target| in equal-width bins, weighted by their counts."""
    index = np.linspace(0, 1, bins + 1)[1:-1].searchsorted(score)
    return abs(np.bincount(index, score - target)).sum() / len(score) if len(score) else np.nan
