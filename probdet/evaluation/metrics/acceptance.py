"""How a certificate's claims turn out on annotated images."""

import numpy as np

from probdet.evaluation.matching.greedy import match_greedily
from probdet.evaluation.matching.partitions import matches_on_objects
from probdet.evaluation.metrics.scores import mean
from probdet.structures import AlignedDetections, Predictions


def acceptance(detections: AlignedDetections, predictions: Predictions) -> dict[str, float]:
    """Measure the accepted detections, whatever the score threshold.

    Args:
        detections: `predictions`, joined to the ground truth.
        predictions: marked by a certificate.

    Returns:
        The number accepted, their share of all and of the correct detections, their pooled
        precision, and the coverage of their intervals, which is NaN if the certificate gives none.
    """
    accepted = detections[predictions.extras["accepted"][detections.row].astype(bool)]
    of_accepted, of_all = (
        match_greedily(accepted, accepted.score),
        match_greedily(detections, detections.score),
    )
    matches = matches_on_objects(accepted)
    true_boxes, rows = detections.gt.box[matches.object], accepted.row[matches.detection]
    low, high = (predictions.extras[f"interval_{side}"][rows] for side in ("low", "high"))
    inside = ((low <= true_boxes) & (true_boxes <= high)).all(1)
    has_intervals = predictions.metadata.applied["certificate"].get("coverage") is not None
    return {
        "accepted": len(accepted),
        "share_of_all": len(accepted) / len(detections) if len(detections) else np.nan,
        "share_of_correct": of_accepted.correct.sum() / max(of_all.correct.sum(), 1),
        "precision": mean(of_accepted.correct[of_accepted.not_ignored]),
        "interval_coverage": mean(inside) if has_intervals else np.nan,
    }
