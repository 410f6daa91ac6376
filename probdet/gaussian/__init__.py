"""Scores and moments of Gaussian boxes, written once for NumPy and torch."""

from probdet.gaussian.density import (
    GAUSSIAN_RADII,
    REGION_LEVELS,
    cholesky,
    covariance_of,
    entropy,
    mahalanobis_squared,
    negative_log_likelihood,
)
from probdet.gaussian.energy import energy_score
from probdet.gaussian.losses import LOSSES
from probdet.gaussian.moments import deltas_to_corners, scale_covariance, transform_covariance

__all__ = [
    "GAUSSIAN_RADII",
    "LOSSES",
    "REGION_LEVELS",
    "cholesky",
    "covariance_of",
    "deltas_to_corners",
    "energy_score",
    "entropy",
    "mahalanobis_squared",
    "negative_log_likelihood",
    "scale_covariance",
    "transform_covariance",
]
