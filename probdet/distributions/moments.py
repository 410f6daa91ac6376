"""Exact moments of Gaussian boxes under a change of coordinates. Corners are (x1, y1, x2, y2)."""

import math

import numpy as np

from probdet.distributions.arrays import Array, constant, namespace

CORNERS_FROM_CENTRE = np.array([[1, 0, -0.5, 0], [0, 1, 0, -0.5], [1, 0, 0.5, 0], [0, 1, 0, 0.5]])
CORNERS_FROM_XYWH = np.array([[1.0, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]])
XYWH_FROM_CORNERS = np.array([[1.0, 0, 0, 0], [0, 1, 0, 0], [-1, 0, 1, 0], [0, -1, 0, 1]])

_IS_SIZE = np.array([0.0, 0, 1, 1])
_MAX_LOG_SIZE = math.log(1000 / 16)  # Detectron2's limit on how far a box may grow


def transform_covariance(covariance: Array, matrix: np.ndarray) -> Array:
    """A S A' for covariances (..., 4, 4) and one matrix A (4, 4), as a single product."""
    both_sides = constant(np.kron(matrix, matrix).T, covariance)
    return (covariance.reshape(-1, 16) @ both_sides).reshape(covariance.shape)


def scale_covariance(covariance: Array, scale: Array) -> Array:
    """D S D, where D = diag(scale) and scale is (..., 4)."""
    return covariance * (scale[..., :, None] * scale[..., None, :])


def deltas_to_corners(deltas: Array, covariance: Array, anchors: Array) -> tuple[Array, Array]:
    """The mean (N, 4) and covariance (N, 4, 4) of the corners, in the anchors' pixels.

    Corners are linear in (dx, dy, exp dw, exp dh), whose moments are those of a log-normal.

    Args:
        deltas: (N, 4), the mean of (dx, dy, dw, dh) with the box coder's weights undone.
        covariance: (N, 4, 4), of the same.
        anchors: (N, 4) corners.
    """
    xp = namespace(deltas)
    is_size = constant(_IS_SIZE, deltas) > 0
    # Not by `diagonal`, which fails in ONNX Runtime when there are no boxes.
    variance = covariance.reshape(*covariance.shape[:-2], 16)[..., ::5]
    growth = xp.exp((deltas + variance / 2).clip(max=_MAX_LOG_SIZE))
    spread = xp.where(is_size[:, None] & is_size, xp.expm1(covariance), covariance)

    size = anchors[..., 2:] - anchors[..., :2]
    unit = xp.concatenate([size, size], -1)
    origin = xp.concatenate([anchors[..., :2] + size / 2, xp.zeros_like(size)], -1)
    mean = origin + unit * xp.where(is_size, growth, deltas)
    spread = scale_covariance(spread, unit * xp.where(is_size, growth, 1.0))
    corners = mean @ constant(CORNERS_FROM_CENTRE.T, mean)
    return corners, transform_covariance(spread, CORNERS_FROM_CENTRE)
