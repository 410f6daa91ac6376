"""The best path over adjacent views."""

import numpy as np

from probdet.multiview.fusion import quality_weights

MAX_HORIZON = 5  # the paths multiply with each step


def gains(predicted: np.ndarray, usual: np.ndarray | None = None) -> np.ndarray:
    """(V,) from qualities (seen, V): each view gathers c(h), or c(lambda) c(h), from those seen."""
    weights = quality_weights(predicted)
    return (weights if usual is None else weights * quality_weights(usual)).sum(0)


def best_path(
    gain: np.ndarray, first: np.ndarray, adjacent: np.ndarray, free: np.ndarray, steps: int
) -> list[int]:
    """Up to `steps` distinct free views with the most gain, starting at one of `first`.

    Args:
        adjacent: (V, A) each view's neighbours, padded with itself.
        free: (V,) a mask of the views not yet seen.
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
