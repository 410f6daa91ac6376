"""A covariance for each box, or a correction of the one it has, fitted by the energy score.

Each edge's log sigma is linear in a few features, with the same weights for all four edges.
"""

from typing import Self

import msgspec
import numpy as np

from probdet.calibration.features import Features, sigmoid
from probdet.data import Predictions
from probdet.data.columns import Id, id_array, positions
from probdet.gaussian import energy_score, scale_covariance

_OUTWARD = np.array([-1.0, -1, 1, 1])
_FEATURES = 9
_MAX_BOXES = 6000  # more would hardly move so few weights
_RIDGE, _CLASS_RIDGE = 1.0, 20.0  # against a loss of about 1 per box
_STEP = 1e-5


class Spread(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """
    Attributes:
        corrects: rescale the given covariance's edges and keep its correlations.
        growth: otherwise, the correlation of the edges in moving outward together.
    """

    corrects: bool
    weights: list[float]
    classes: list[Id]
    class_offsets: list[float]
    growth: float

    def __post_init__(self) -> None:
        if len(self.weights) != _FEATURES or len(self.classes) != len(self.class_offsets):
            raise ValueError("the weights have the wrong length")

    @classmethod
    def fit(cls, features: Features, rows: np.ndarray, residual: np.ndarray) -> Self:
        """From the errors (R, 4), in pixels, of the detections `rows`. Each counts by its score."""
        from scipy.optimize import minimize

        p = features.predictions
        corrects = p.covariance is not None and bool((p.covariance.diagonal(0, 1, 2) > 0).any())
        # The best-scored rows of a weighted draw, so that a long weak tail takes no time.
        keep = np.argsort(np.random.default_rng(0).random(len(rows)) / (p.score[rows] + 1e-9))[
            :_MAX_BOXES
        ]
        weight = np.maximum(
            p.score[rows[keep]], p.score[rows].sum() / _MAX_BOXES * (len(rows) > len(keep))
        )
        rows, residual = rows[keep], residual[keep]
        inputs = np.stack(np.broadcast_arrays(*_inputs(features, corrects)), -1)[rows]
        classes = id_array(sorted(set(p.category_id[rows].tolist())))
        label = positions(p.category_id[rows], classes)
        given = p.covariance[rows] if corrects and p.covariance is not None else None
        typical = np.average(np.linalg.norm(residual, axis=1), weights=weight) + 1e-6
        weight = weight / weight.mean() / typical
        penalty = np.r_[
            0, np.full(_FEATURES - 1, _RIDGE), np.full(len(classes), _CLASS_RIDGE), _RIDGE
        ]

        def losses(log_scale: np.ndarray, growth: float) -> np.ndarray:
            base = _correlation(float(sigmoid(np.array(growth)))) if given is None else given
            return weight * energy_score(
                residual, scale_covariance(base, _scale(log_scale)), np.zeros(4)
            )

        def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            log_scale = inputs @ x[:_FEATURES] + x[_FEATURES:-1][label, None]
            value = losses(log_scale, x[-1])
            # Five differences per box give every weight's gradient, with no autograd to install.
            by_edge = np.stack(
                [losses(log_scale + step, x[-1]) - value for step in _STEP * np.eye(4)], 1
            )
            by_growth = 0 if corrects else (losses(log_scale, x[-1] + _STEP) - value).sum()
            by_class = np.bincount(label, by_edge.sum(1), len(classes))
            gradient = np.r_[np.einsum("re,ref->f", by_edge, inputs), by_class, by_growth] / _STEP
            return (value.sum() + penalty @ x**2 / 2) / len(rows), (gradient + penalty * x) / len(
                rows
            )

        start = np.zeros(len(penalty))
        start[0] = 0 if corrects else np.log(typical / 4)
        x = minimize(
            objective, start, jac=True, method="L-BFGS-B", options={"maxfun": 40, "ftol": 1e-6}
        ).x
        growth = 0.0 if corrects else float(sigmoid(x[-1]))
        return cls(
            corrects, x[:_FEATURES].tolist(), classes.tolist(), x[_FEATURES:-1].tolist(), growth
        )

    def __call__(self, features: Features) -> Predictions:
        """The predictions with their new covariances."""
        p = features.predictions
        offset = np.append(self.class_offsets, 0)[positions(p.category_id, id_array(self.classes))]
        terms = zip(self.weights, _inputs(features, self.corrects), strict=True)
        scale = _scale(offset[:, None] + sum(weight * column for weight, column in terms))
        parts = {name: column for name, column in p.extras.items() if column.shape[1:] == (4, 4)}
        if self.corrects:
            parts = {name: scale_covariance(column, scale) for name, column in parts.items()}
            return p.replace(
                covariance=scale_covariance(p.covariance, scale), extras=p.extras | parts
            )
        extras = {name: column for name, column in p.extras.items() if name not in parts}
        return p.replace(
            covariance=scale_covariance(_correlation(self.growth), scale), extras=extras
        )


def _inputs(features: Features, corrects: bool) -> list[np.ndarray]:
    """Columns that broadcast to (N, 4)."""
    size, near = features.log_size, features.neighbours
    given = features.log_sigma - 1.5 if corrects else np.zeros((1, 1))
    return [
        np.ones((1, 1)),
        np.array([[0.5, -0.5, 0.5, -0.5]]),
        size[:, [0, 1, 0, 1]],
        size[:, [1, 0, 1, 0]],
        features.confidence[:, None],
        np.log(near.weight + 0.02)[:, None] / 2 + 1,
        np.log1p(near.disagreement) - 1,
        given,
        given.mean(1, keepdims=True),
    ]


def _scale(log_scale: np.ndarray) -> np.ndarray:
    return np.exp(log_scale.clip(-12, 12))


def _correlation(growth: float) -> np.ndarray:
    return (1 - growth) * np.eye(4) + growth * np.outer(_OUTWARD, _OUTWARD)
