"""Likelihood and entropy of 4-D Gaussians, from their Cholesky factor L (S = L L').

Residuals are (..., 4) and factors (..., 4, 4). Logarithms are natural.
"""

import math

import numpy as np

from probdet.gaussian.arrays import Array, diagonal, namespace

REGION_LEVELS = (0.5, 0.9, 0.95)
# The Mahalanobis radii that hold those shares of a Gaussian: roots of chi-square(4) quantiles.
GAUSSIAN_RADII = (1.8321282651695874, 2.7891648104288955, 3.0802157451680476)

_LOG_NORMALISER = 2 * math.log(2 * math.pi)
_SINGULAR_PIVOT = 1e-12


def cholesky(covariance: np.ndarray, jitter: np.ndarray | float = 0.0) -> np.ndarray:
    """The factor of covariance + jitter I, with NaN from the first pivot that is not positive.

    LAPACK is slower on small matrices, and refuses a whole batch for one singular member.
    """
    s = np.moveaxis(covariance, (-2, -1), (0, 1))
    factor = np.zeros(s.shape)
    for j in range(4):
        pivot = s[j, j] + jitter - sum(factor[j, k] ** 2 for k in range(j))
        factor[j, j] = np.sqrt(np.where(pivot > _SINGULAR_PIVOT * s[j, j], pivot, np.nan))
        for i in range(j + 1, 4):
            known = sum(factor[i, k] * factor[j, k] for k in range(j))
            factor[i, j] = (s[i, j] - known) / factor[j, j]
    return np.moveaxis(factor, (0, 1), (-2, -1))


def covariance_of(factor: Array) -> Array:
    return factor @ factor.swapaxes(-1, -2)


def mahalanobis_squared(residual: Array, factor: Array) -> Array:
    """r' S^-1 r, by forward substitution."""
    whitened: list[Array] = []
    for i in range(4):
        known = sum(factor[..., i, k] * z for k, z in enumerate(whitened))
        whitened.append((residual[..., i] - known) / factor[..., i, i])
    return sum(z**2 for z in whitened)


def entropy(factor: Array) -> Array:
    """Differential entropy in nats: log det(2 pi e S) / 2."""
    return _half_log_determinant(factor) + _LOG_NORMALISER + 2


def negative_log_likelihood(residual: Array, factor: Array) -> Array:
    """(r' S^-1 r + log det(2 pi S)) / 2, in nats. Lower is better."""
    distance = mahalanobis_squared(residual, factor)
    return 0.5 * distance + _half_log_determinant(factor) + _LOG_NORMALISER


def _half_log_determinant(factor: Array) -> Array:
    return namespace(factor).log(diagonal(factor)).sum(-1)
