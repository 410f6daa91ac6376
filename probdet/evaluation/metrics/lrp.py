"""Optimal localisation-recall-precision error (Oksuz et al. 2018). From 0, the best, to 1."""

from typing import Any

import numpy as np

from probdet.evaluation.matching.greedy import match_greedily_at
from probdet.evaluation.matching.partitions import rank_by_class
from probdet.evaluation.metrics.coco_ap import objects_to_find
from probdet.evaluation.metrics.scores import mean
from probdet.structures import AlignedDetections

TAU = 0.5


def compute(everything: AlignedDetections, kept: AlignedDetections) -> dict[str, Any]:
    """Over all detections, since each class finds its own best threshold."""
    counts, correct, iou = next(match_greedily_at(everything, [TAU]))
    per_class = np.bincount(objects_to_find(everything.gt).label).tolist()
    ranked = (rows[counts[rows]] for rows in rank_by_class(everything, everything.row))
    best = [
        _optimum(everything.score[rows], correct[rows], iou[rows], objects)
        for rows, objects in zip(ranked, per_class, strict=False)
        if objects
    ]
    columns = np.array(best).reshape(-1, 4).T
    names = ("olrp", "olrp_localization", "olrp_fp", "olrp_fn")
    return {"olrp": {n: mean(c[~np.isnan(c)]) for n, c in zip(names, columns, strict=True)}}


def _optimum(score: np.ndarray, correct: np.ndarray, iou: np.ndarray, objects: int) -> list[float]:
    """One class's least LRP and its three parts, from detections in order of score."""
    if not correct.any():
        return [1, np.nan, np.nan, 1]
    cut = np.diff(score, append=-np.inf) != 0  # a threshold cannot part equal scores
    tp, fp, error = (np.cumsum(x)[cut] for x in (correct, ~correct, (1 - iou) * correct))
    lrp = (error / (1 - TAU) + fp + objects - tp) / (objects + fp)
    i = np.where(tp > 0, lrp, np.inf).argmin()
    return [lrp[i], error[i] / tp[i], fp[i] / (tp[i] + fp[i]), 1 - tp[i] / objects]
