"""How a certificate's claims turn out on annotated images."""

import numpy as np

from probdet.data import Aligned, Predictions
from probdet.evaluation.matching import on_objects
from probdet.evaluation.scores import mean
from probdet.evaluation.verdicts import verdicts


def acceptance(found: Aligned, predictions: Predictions) -> dict[str, float]:
    """Of the accepted detections, whatever the score threshold."""
    accepted = found[predictions.extras["accepted"][found.row].astype(bool)]
    some, every = verdicts(accepted, accepted.score), verdicts(found, found.score)
    matches = on_objects(accepted)
    true, rows = found.gt.box[matches.object], accepted.row[matches.detection]
    low, high = (predictions.extras[f"interval_{side}"][rows] for side in ("low", "high"))
    return {
        "accepted": len(accepted),
        "share_of_all": len(accepted) / len(found) if len(found) else np.nan,
        "share_of_correct": some.correct.sum() / max(every.correct.sum(), 1),
        "precision": mean(some.correct[some.counts]),
        "interval_coverage": mean(((low <= true) & (true <= high)).all(1)),
    }
