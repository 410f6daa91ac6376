"""From pairs' class distributions to one. A pair's quality is log p(true class | pair)."""

import numpy as np
from numpy.typing import ArrayLike


def quality_weights(qualities: ArrayLike) -> np.ndarray:
    """c(x) = x - min - max, after clipping to at most 0. They are equal if all would be 0."""
    clipped = np.minimum(np.asarray(qualities, dtype=float), 0)
    weights = (clipped - clipped.min(initial=0)) - clipped.max(initial=-np.inf)
    return weights if weights.any() else np.ones_like(weights)


def fuse(probs: np.ndarray, qualities: ArrayLike) -> np.ndarray:
    """(P, K) and (P,) -> (K,), the mean weighted by quality."""
    return np.average(probs, 0, quality_weights(qualities))
