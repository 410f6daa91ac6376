"""How well scores predict quality: LaECE0 and LaACE0 (Kuzucu et al. 2024), and D-ECE."""

from typing import Any

import numpy as np

from probdet.data import Aligned
from probdet.data.columns import groups
from probdet.evaluation.coco_ap import CocoEvaluation
from probdet.evaluation.further import Undefined
from probdet.evaluation.scores import mean


def compute(everything: Aligned, kept: Aligned) -> dict[str, Any]:
    """Over the kept detections of classes that have objects. From 0, the best, to 1."""
    if ((kept.score < 0) | (kept.score > 1)).any():
        raise Undefined("it needs scores between 0 and 1")
    coco = CocoEvaluation(kept, [0.0, 0.5])
    annotated, score = coco.objects[kept.label] > 0, kept.score

    counts, _, iou = coco.verdicts(0.0)
    used = np.flatnonzero(counts & annotated)
    classes = [used[rows] for rows in groups(kept.label[used], len(coco.objects)) if len(rows)]
    counts, correct, _ = coco.verdicts(0.5)
    section = {
        "laece0": mean([binned_error(score[rows], iou[rows], 25) for rows in classes]),
        "laace0": mean([abs(score[rows] - iou[rows]).mean() for rows in classes]),
        "dece": binned_error(score[counts & annotated], correct[counts & annotated], 10),
    }
    return {"laece": section}


def binned_error(score: np.ndarray, target: np.ndarray, bins: int) -> float:
    """|mean score - mean target| in equal-width bins, weighted by their counts."""
    index = np.linspace(0, 1, bins + 1)[1:-1].searchsorted(score)
    return abs(np.bincount(index, score - target)).sum() / len(score) if len(score) else np.nan
