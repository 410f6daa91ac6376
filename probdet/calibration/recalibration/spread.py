"""A covariance for each box, or a correction of the one it has, fitted by the energy score.

Each edge's log sigma is linear in a few features, with the same weights for all four edges.
"""

from typing import Self

import msgspec
import numpy as np

from probdet.calibration.recalibration.features import Features, sigmoid
from probdet.distributions import energy_score
from probdet.distributions.moments import scale_covariance
from probdet.structures import Predictions
from probdet.structures.columns import Id, id_array, positions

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
        keep, weight = _sample(p.score[rows])
        rows, residual = rows[keep], residual[keep]
        inputs = np.stack(
            [np.broadcast_to(column, (len(p), 4))[rows] for column in _inputs(features, corrects)],
            axis=-1,
        )
        classes = id_array(sorted(set(p.category_id[rows].tolist())))
        label = positions(p.category_id[rows], classes)
        given = p.covariance[rows] if corrects and p.covariance is not None else None
        typical = np.average(np.linalg.norm(residual, axis=1), weights=weight) + 1e-6
        weight = weight / weight.mean() / typical
        # The weights of the features, of the classes, and of the growth.
        penalty = np.r_[0, [_RIDGE] * (_FEATURES - 1), [_CLASS_RIDGE] * len(classes), _RIDGE]

        def losses(log_scale: np.ndarray, growth: float) -> np.ndarray:
            base = _correlation(float(sigmoid(np.array(growth)))) if given is None else given
            covariance = scale_covariance(base, _scale(log_scale))
            return weight * energy_score(residual, covariance, np.zeros(4))

        def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            log_scale = inputs @ x[:_FEATURES] + x[_FEATURES:-1][label, None]
            value = losses(log_scale, x[-1])
            # Five differences per box give every weight's gradient, with no autograd to install.
            by_edge = np.array([losses(log_scale + h, x[-1]) - value for h in _STEP * np.eye(4)])
            by_growth = 0 if corrects else (losses(log_scale, x[-1] + _STEP) - value).sum()
            by_class = np.bincount(label, by_edge.sum(0), len(classes))
            gradient = np.r_[np.einsum("er,ref->f", by_edge, inputs), by_class, by_growth] / _STEP
            loss = value.sum() + penalty @ x**2 / 2
            return loss / len(rows), (gradient + penalty * x) / len(rows)

        start, limits = np.zeros(len(penalty)), {"maxfun": 40, "ftol": 1e-6}
        start[0] = 0 if corrects else np.log(typical / 4)
        x = minimize(objective, start, jac=True, method="L-BFGS-B", options=limits).x
        weights, offsets = x[:_FEATURES].tolist(), x[_FEATURES:-1].tolist()
        growth = 0.0 if corrects else float(sigmoid(x[-1]))
        return cls(corrects, weights, classes.tolist(), offsets, growth)

    def __call__(self, features: Features) -> Predictions:
        """The predictions with their new covariances."""
        p = features.predictions
        offset = np.append(self.class_offsets, 0)[positions(p.category_id, id_array(self.classes))]
        terms = zip(self.weights, _inputs(features, self.corrects), strict=True)
        scale = _scale(offset[:, None] + sum(weight * column for weight, column in terms))
        parts = {name: column for name, column in p.extras.items() if column.shape[1:] == (4, 4)}
        if self.corrects:
            p = p.with_extras(**{k: scale_covariance(part, scale) for k, part in parts.items()})
            return p.replace(covariance=scale_covariance(p.covariance, scale))
        covariance = scale_covariance(_correlation(self.growth), scale)
        extras = {name: column for name, column in p.extras.items() if name not in parts}
        return p.replace(covariance=covariance, extras=extras)


def _sample(score: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows drawn by score, so that a long weak tail takes no time, and what each counts for."""
    draw = np.random.default_rng(0).random(len(score)) / (score + 1e-9)
    keep = np.argsort(draw)[:_MAX_BOXES]
    least = score.sum() / _MAX_BOXES if len(keep) < len(score) else 0
    return keep, np.maximum(score[keep], least)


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
