"""How likely each detection is to be wrong, from what its score does not already say.

This is the realistic predictor of Wang and Vasconcelos (2018), fitted after training.
"""

from typing import Literal, Self

import msgspec
import numpy as np

from probdet.calibration.certification.rule import priority
from probdet.calibration.ranking import Ranking
from probdet.calibration.recalibration.features import Features, logit, sigmoid
from probdet.calibration.recalibration.logistic import fit_logistic
from probdet.structures import AlignedDetections

_FOLDS = 4
_FEATURES = 11
_RIDGE = 3.0


class Hardness(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """
    Attributes:
        winner: the order with the least area under its risk-coverage curve, on held-out images:
            the calibrated "score", the detector's own "trained" column, or the "fitted" residual.
        areas: those areas.
    """

    winner: Literal["score", "trained", "fitted"]
    areas: dict[str, float]
    weights: list[float]
    uses_covariance: bool

    def __post_init__(self) -> None:
        if len(self.weights) != _FEATURES:
            raise ValueError("the weights have the wrong length")

    @classmethod
    def fit(
        cls,
        features: Features,
        found: AlignedDetections,
        by_score: Ranking,
        logits: np.ndarray,
        uses_covariance: bool,
    ) -> Self:
        """`logits` are the calibrated scores', for all predictions; `found` are those scored."""
        inputs = np.column_stack(_inputs(features, logits, uses_covariance))[found.row]
        logits = logits[found.row]
        counts, correct = by_score.counts, by_score.correct

        def fit_on(rows: np.ndarray) -> np.ndarray:
            return fit_logistic(inputs[rows], correct[rows], logits[rows], _RIDGE)

        fold, held_out = found.image % _FOLDS, logits.copy()
        for index in range(_FOLDS):
            if (counts & (fold != index)).any():
                held_out[fold == index] += inputs[fold == index] @ fit_on(counts & (fold != index))
        orders = {"score": by_score, "fitted": Ranking(found, held_out)}
        if "hardness" in features.predictions.extras:
            trained = priority(features.predictions, "hardness")
            orders["trained"] = Ranking(found, trained[found.row])
        areas = {name: order.area for name, order in orders.items()}
        winner = min(areas, key=areas.__getitem__)  # the score, if they tie
        return cls(winner, areas, fit_on(counts).tolist(), uses_covariance)  # type: ignore[arg-type]

    def __call__(self, features: Features, logits: np.ndarray) -> np.ndarray:
        if self.winner == "trained":
            return features.predictions.extras["hardness"]
        if self.winner == "fitted":
            terms = zip(self.weights, _inputs(features, logits, self.uses_covariance), strict=True)
            logits = logits + sum(weight * column for weight, column in terms)
        return sigmoid(-logits)


def _inputs(features: Features, logits: np.ndarray, uses_covariance: bool) -> list[np.ndarray]:
    near, zero = features.neighbours, np.zeros(len(logits))
    size = features.log_size.mean(1)
    trained = features.predictions.extras.get("hardness")
    return [
        zero + 1,
        features.confidence,
        size,
        abs(features.log_size[:, 0] - features.log_size[:, 1]),
        np.log(near.weight + 0.02) / 2 + 1,
        np.log1p(near.disagreement.mean(1)) - size,
        near.rival * 3,
        near.enclosed,
        near.enclosing,
        features.log_sigma.mean(1) - size - 1.5 if uses_covariance else zero,
        zero if trained is None else logit(trained.astype(float)).clip(-8, 8) / 4,
    ]
