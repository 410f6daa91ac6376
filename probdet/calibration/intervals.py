"""Conformal box intervals: mean +- q times each edge's scale."""

from typing import Literal, Self

import msgspec
import numpy as np

from probdet.data import Aligned, Predictions
from probdet.evaluation.matching import on_objects
from probdet.evaluation.scores import residuals

Scale = Literal["sigma", "size"]


class Intervals(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """
    Attributes:
        scale: each edge's predicted "sigma", or the root of the box's "size" across that edge.
        scores: sorted; for each calibration box, its largest scaled error.
    """

    coverage: float
    scale: Scale
    scores: list[float]

    @classmethod
    def fit(cls, accepted: Aligned, coverage: float, scale: Scale) -> Self:
        matches = on_objects(accepted)
        scaled = abs(residuals(accepted, matches)) / _scales(accepted, scale)[matches.detection]
        return cls(coverage, scale, sorted(scaled.max(1).tolist()))

    def multiples(self, accepted: np.ndarray) -> np.ndarray:
        """q for images with so many accepted detections, all of which might lie outside."""
        rank = np.ceil(self.coverage * (len(self.scores) + accepted.clip(min=1)) - 1e-9).astype(int)
        return np.append(self.scores, np.inf)[(rank - 1).clip(max=len(self.scores))]

    def __call__(
        self, predictions: Predictions, accepted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The corners' lower and upper limits (N, 4). `accepted` counts in each one's image."""
        reach = self.multiples(accepted)[:, None] * _scales(predictions, self.scale)
        return predictions.mean - reach, predictions.mean + reach


def _scales(found: Aligned | Predictions, scale: Scale) -> np.ndarray:
    if scale == "size" or not len(found):
        return np.sqrt(np.tile(found.mean[:, 2:] - found.mean[:, :2], 2).clip(min=1))
    assert found.covariance is not None
    return np.sqrt(found.covariance.diagonal(0, 1, 2).clip(min=1e-4))
