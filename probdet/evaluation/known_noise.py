"""Predicted sigmas against true ones, where the truth is known: on generated scenes."""

import json
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from probdet.distributions.gaussian import edge_sigma
from probdet.evaluation.report import Report


def sigma_rank_correlation(report: Report) -> float:
    """Return Spearman's correlation over the edges of all kept detections that are on an object."""
    kept, matches = report.details.kept, report.details.matches[report.details.on_object]
    assert kept.covariance is not None
    annotations = json.loads(Path(kept.gt.source).read_bytes())["annotations"]
    true = np.array([annotation["sigma"] for annotation in annotations])[matches.object]
    predicted = edge_sigma(kept.covariance[matches.detection])
    return float(spearmanr(true.ravel(), predicted.ravel()).statistic)
