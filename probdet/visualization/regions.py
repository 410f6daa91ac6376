"""A Gaussian box's uncertainty as an ellipse around each of its two corners."""

from typing import NamedTuple

import numpy as np

from probdet.structures import Metadata

_POINTS = 24

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442", "#000000")


class Region(NamedTuple):
    radius: float  # Mahalanobis
    name: str


def shown_region(metadata: Metadata) -> Region:
    """Real errors are heavy-tailed, so only a calibrated radius may be called a 90% region."""
    return Region(metadata.radii[1], "90% region") if metadata.radii else Region(2.0, "2 sigma")


def corner_ellipses(mean: np.ndarray, covariance: np.ndarray, radius: float) -> np.ndarray:
    """(N, 2, points, 2) in pixels: the 4-D region's shadow on each corner's plane."""
    blocks = np.stack([covariance[:, :2, :2], covariance[:, 2:, 2:]], 1)
    variances, axes = np.linalg.eigh(blocks)
    angle = np.linspace(0, 2 * np.pi, _POINTS, endpoint=False)
    circle = radius * np.stack([np.cos(angle), np.sin(angle)], 1)
    stretched = circle * np.sqrt(variances.clip(min=0))[..., None, :]
    return mean.reshape(-1, 2, 1, 2) + stretched @ axes.mT
