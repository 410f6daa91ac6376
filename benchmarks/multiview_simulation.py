"""Pair weighting on a 4x4 grid of views, with and without a leak of the label into h.

Half of the 120 pairs have a good pose. Four adjacent views are planned and all six pairs fused;
the figure is the mean probability of the true class. When h is the true quality plus noise, it
carries the outcome of views not yet seen. An independent draw removes that leak.
"""

import numpy as np

from probdet.evaluation.tables import table
from probdet.multiview.quality import best_path, fuse, gains

SIDE, VIEWS, SAMPLES = 4, 4, 1000
COLUMNS = ("mean", "lambda", "plan with lambda", "true q", "predicted q")
_CELLS = np.indices((SIDE, SIDE)).reshape(2, -1).T
_ADJACENT = abs(_CELLS[:, None] - _CELLS).max(2) <= 1
# Padded with the cell itself, which a path never repeats.
NEIGHBOURS = np.array([np.r_[np.flatnonzero(row), [v] * 9][:9] for v, row in enumerate(_ADJACENT)])


def symmetric(values: np.ndarray) -> np.ndarray:
    upper = np.triu(values, 1)
    return upper + upper.swapaxes(-1, -2)


def plan(
    start: int, predicted: np.ndarray, usual: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The pairs among the views that are visited."""
    path = [start]
    while len(path) < VIEWS:
        free = ~np.isin(np.arange(SIDE**2), path)
        gain = gains(predicted[path], None if usual is None else usual[path])
        path += best_path(gain, NEIGHBOURS[path[-1]], NEIGHBOURS, free, VIEWS - len(path))[:1]
    a, b = np.triu_indices(VIEWS, 1)
    return np.array(path)[a], np.array(path)[b]


def simulate(good_activation: float, leak: bool, rng: np.random.Generator) -> list[float]:
    shape, good = (SAMPLES, SIDE**2, SIDE**2), np.zeros((SIDE**2,) * 2)
    good[np.triu_indices(SIDE**2, 1)] = rng.permutation(120) < 60

    def qualities() -> np.ndarray:
        lead = rng.normal(np.where(good, good_activation, 0.5), 0.5, shape) - rng.normal(
            0, 0.5, shape
        )
        return symmetric(-np.logaddexp(0, -lead))

    true, usual, results = qualities(), qualities().mean(0), []
    predicted = (true if leak else qualities()) + symmetric(rng.normal(0, 0.5, shape))
    for q, h in zip(true, predicted, strict=True):
        start = int(rng.integers(SIDE**2))
        plain, with_lambda = plan(start, h, None), plan(start, h, usual)
        choices = ((plain, 0 * q), (plain, usual), (with_lambda, usual), (plain, q), (plain, h))
        results.append([fuse(np.exp(q[pairs]), quality[pairs]) for pairs, quality in choices])
    return np.mean(results, 0).tolist()


def main() -> None:
    rng = np.random.default_rng(0)
    rows = [
        [f"{name} pose, {'leaking' if leak else 'independent'} h", *simulate(activation, leak, rng)]
        for name, activation in (("strong", 10), ("weak", 1))
        for leak in (True, False)
    ]
    print(table(["", *COLUMNS], rows, markdown=True))


if __name__ == "__main__":
    main()
