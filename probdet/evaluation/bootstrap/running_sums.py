"""Running sums of image weights along a list of detections, for many resamples at once.

NumPy accumulates one number at a time. Here the list is cut into M stretches of L entries, and each
operation takes one entry of every stretch in all B resamples, which uses vector instructions.
"""

import math
from itertools import pairwise

import numpy as np

STRETCH = 16
_ENTRIES_PER_BLOCK = 1 << 14  # whose weights stay in the processor's cache


def narrowed(weights: np.ndarray) -> np.ndarray:
    """Return (I, B) weights in the smallest whole type that holds a stretch's sum: mostly bytes."""
    return weights.astype(np.min_scalar_type(STRETCH * int(weights.max())), order="C")


class RunningSums:
    """Maps `narrowed` weights (I, B) to (Q, B) int32: the weight of a list's first entries.

    Args:
        image: (N,) the image of each entry.
        counts: (Q,) how many entries each sum takes.
    """

    def __init__(self, image: np.ndarray, counts: np.ndarray) -> None:
        # One more entry goes first, and is left out of all sums, so that a count is an index.
        padded = np.pad(image, (1, -(len(image) + 1) % STRETCH))
        self._image = padded.reshape(-1, STRETCH).T.copy()
        self._stretch, place = np.divmod(counts, STRETCH)
        self._entry = place * self._image.shape[1] + self._stretch

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        within = weights.take(self._image, 0)
        within[0, 0] = 0
        accumulate_in_place(np.add, within)
        before = np.zeros(within.shape[1:], np.int32)
        before[1:] = within[-1, :-1]
        _sum_up_in_place(before)
        sums = before.take(self._stretch, 0)
        sums += within.reshape(-1, weights.shape[1]).take(self._entry, 0)
        return sums


class LongRunningSums:
    """As `RunningSums`, for ascending `counts` and a list of any length."""

    def __init__(self, image: np.ndarray, counts: np.ndarray) -> None:
        self._count, self._blocks = len(counts), []
        for start in range(0, len(image) + 1, _ENTRIES_PER_BLOCK):
            block = image[start : start + _ENTRIES_PER_BLOCK]
            rows = slice(*counts.searchsorted([start, start + _ENTRIES_PER_BLOCK]))
            self._blocks.append((rows, RunningSums(block, np.r_[counts[rows] - start, len(block)])))

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        sums = np.empty((self._count, weights.shape[1]), np.int32)
        so_far = np.zeros(weights.shape[1], np.int32)
        for rows, block in self._blocks:
            within = block(weights)
            np.add(so_far, within[:-1], out=sums[rows])
            so_far += within[-1]
        return sums


def accumulate_in_place(operation: np.ufunc, values: np.ndarray) -> None:
    """Do `operation.accumulate` along a short first axis."""
    for earlier, later in pairwise(values):
        operation(earlier, later, out=later)


def _sum_up_in_place(rows: np.ndarray) -> None:
    """Do `np.cumsum` along a long first axis: first within runs of rows, then from run to run."""
    length = math.isqrt(len(rows))
    for place in range(1, length):
        later = rows[place::length]
        later += rows[place - 1 :: length][: len(later)]
    for start in range(length, len(rows), length):
        rows[start : start + length] += rows[start - 1]
