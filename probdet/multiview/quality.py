"""The two uses of a pair's quality: to weight its vote, and to choose the views to visit next.

The quality of a pair of views is log p(true class | pair), so it is at most 0 and higher is better.
Shapes: P pairs, K classes, V poses that the camera can take, S views seen so far.
"""

import numpy as np
from numpy.typing import ArrayLike

MAX_HORIZON = 5  # the paths multiply with each step


def quality_weights(qualities: ArrayLike) -> np.ndarray:
    """Turn qualities into weights that are not negative, by x - min(x) - max(x).

    Args:
        qualities: log probabilities of any shape. Those above 0 count as 0.

    Returns:
        Weights of the same shape, not normalised. They are all 1 if they would all be 0.

    Example:
        >>> quality_weights([-10, -1, -4]).tolist()
        [1.0, 10.0, 7.0]
    """
    clipped = np.minimum(np.asarray(qualities, dtype=float), 0)
    weights = (clipped - clipped.min(initial=0)) - clipped.max(initial=-np.inf)
    return weights if weights.any() else np.ones_like(weights)


def fuse(probs: np.ndarray, qualities: ArrayLike) -> np.ndarray:
    """Return the (K,) mean of pairs' (P, K) class probabilities, weighted by (P,) qualities."""
    return np.average(probs, 0, quality_weights(qualities))


def gains(predicted: np.ndarray, usual: np.ndarray | None = None) -> np.ndarray:
    """Return what there is to gain at each pose: the weights of its pairs with the views so far.

    Args:
        predicted: (S, V) the quality predicted for pairing each view with each pose.
        usual: (S, V) the mean quality of those relative poses. If given, its weights multiply.

    Returns:
        (V,) gains.
    """
    weights = quality_weights(predicted)
    if usual is not None:
        weights = weights * quality_weights(usual)
    return weights.sum(0)


def best_path(
    gain: np.ndarray, first: np.ndarray, adjacent: np.ndarray, free: np.ndarray, steps: int
) -> list[int]:
    """Find the path over adjacent poses that gains the most.

    Args:
        gain: (V,) the gain at each pose.
        first: the indices of the poses at which a path may start.
        adjacent: (V, any) each pose's neighbours, padded with itself.
        free: (V,) true for the poses that have not been visited.
        steps: the length of the path. It is cut to `MAX_HORIZON`.

    Returns:
        The indices of up to `steps` distinct free poses, in the order of the visits.
    """
    paths = first[free[first], None]
    for _ in range(min(steps, MAX_HORIZON) - 1):
        options = adjacent[paths[:, -1]]
        row, column = np.nonzero(free[options] & (options[:, :, None] != paths[:, None]).all(2))
        if not len(row):
            break
        paths = np.column_stack([paths[row], options[row, column]])
    if not len(paths):
        return []
    # Of paths through the same views, the one that gains soonest. Mirror images gain equally, and
    # rounding errors must not choose between them.
    total = gain[paths] @ (1 - 1e-6 * np.arange(paths.shape[1]))
    return paths[np.argmax(total >= total.max() - 1e-12 * abs(total).max())].tolist()
