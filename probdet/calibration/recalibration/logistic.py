"""Logistic regression with a ridge penalty, shared by the score map and the hardness model."""

import numpy as np

from probdet.calibration.recalibration.features import sigmoid

_MAX_ROWS = 100_000  # more would hardly move a dozen weights


def fit_logistic(
    inputs: np.ndarray,
    target: np.ndarray,
    offset: np.ndarray,
    ridge: float,
    lower: np.ndarray | None = None,
) -> np.ndarray:
    """Weights (F,) for sigmoid(offset + inputs @ weights), each at least its `lower` bound."""
    from scipy.optimize import Bounds, minimize

    if len(target) > _MAX_ROWS:
        rows = np.random.default_rng(0).choice(len(target), _MAX_ROWS, replace=False)
        inputs, target, offset = inputs[rows], target[rows], offset[rows]

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        z = offset + inputs @ weights
        loss = (np.logaddexp(0, z) - target * z).sum() + ridge * weights @ weights / 2
        return loss / len(z), (inputs.T @ (sigmoid(z) - target) + ridge * weights) / len(z)

    start, bounds = np.zeros(inputs.shape[1]), None if lower is None else Bounds(lower)
    return minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds).x
