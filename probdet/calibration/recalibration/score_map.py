"""A strictly increasing map from a score to the chance of being a true positive at IoU 0.5."""

from typing import Self

import msgspec
import numpy as np

from probdet.calibration.recalibration.features import logit, sigmoid
from probdet.calibration.recalibration.logistic import fit_logistic

_MIN_SLOPE = 0.05  # a flat stretch would tie scores, and so change AP
_ENDS = 36.0  # beyond every logit
_PER_SEGMENT = 150


class ScoreMap(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Piecewise linear from logits to logits."""

    knots: list[float]
    values: list[float]

    def __post_init__(self) -> None:
        rising = (np.diff(self.knots) > 0).all() and (np.diff(self.values) > 0).all()
        if not (rising and len(self.knots) == len(self.values) > 1):
            raise ValueError("knots and values must rise together")

    @classmethod
    def fit(cls, score: np.ndarray, correct: np.ndarray) -> Self:
        x = logit(score)
        # Knots go where the correct detections are; the many weak ones need few.
        segments = int(np.clip(min(correct.sum(), (~correct).sum()) // _PER_SEGMENT, 1, 8))
        inner = np.unique(np.quantile(x[correct], np.arange(1, segments) / segments).round(2))
        knots = np.r_[-_ENDS, inner, _ENDS]

        def basis(x: np.ndarray) -> np.ndarray:
            ramps = x[:, None].clip(knots[:-1], knots[1:]) - np.zeros(1).clip(knots[:-1], knots[1:])
            return np.column_stack([np.ones(len(x)), ramps])

        # The weights are departures from the identity.
        lower = np.r_[-np.inf, np.full(len(knots) - 1, _MIN_SLOPE - 1)]
        weights = fit_logistic(basis(x), correct, x, ridge=2.0, lower=lower)
        return cls(knots.tolist(), (knots + basis(knots) @ weights).tolist())

    def logits(self, score: np.ndarray) -> np.ndarray:
        return np.interp(logit(score), self.knots, self.values)

    def __call__(self, score: np.ndarray) -> np.ndarray:
        # Past a logit of 15 the steps shrink, so that float64 still tells the scores apart.
        z = self.logits(score)
        return sigmoid(np.where(z > 15, 15 + np.log1p(abs(z - 15)), z))


def with_score(
    probs: np.ndarray, label: np.ndarray, score: np.ndarray, softmax: bool
) -> np.ndarray:
    """Class vectors whose entry at `label` is `score`.

    The other classes fall in proportion when it falls, and background takes up the difference.
    When it rises under a softmax, all other entries give way in proportion.
    """
    rows = np.arange(len(probs))
    old = probs[rows, label].astype(float)
    factor = np.minimum(score / old.clip(min=1e-30), 1)
    if softmax:
        factor = np.where(score > old, (1 - score) / (1 - old).clip(min=1e-30), factor)
    result = probs * factor.astype(np.float32)[:, None]
    result[rows, label] = score
    if softmax:
        result[:, -1] = (1 - np.einsum("nk->n", result[:, :-1])).clip(min=0)
    return result
