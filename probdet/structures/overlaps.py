"""Which boxes overlap, without forming every pair."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from probdet.structures.boxes import iou
from probdet.structures.columns import concatenated_ranges

Measure = Callable[[np.ndarray, np.ndarray], np.ndarray]

_PAIRS_PER_BLOCK = 1 << 16
_FAR = 1e6  # pixels; farther edges are looked up as if they were here


def nearby_pairs(
    boxes: np.ndarray, group: np.ndarray, others: np.ndarray, other_group: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of index pairs that include every overlapping pair within a group, such as an image.

    The first index ascends, and all of its pairs are in one block.
    """

    def line(x: np.ndarray, of: np.ndarray) -> np.ndarray:
        """The groups' x axes, laid end to end."""
        return of * (4 * _FAR) + x.clip(-_FAR, _FAR)

    left = line(others[:, 0], other_group)
    order = np.argsort(left, kind="stable")
    reach = np.maximum.accumulate(line(others[:, 2], other_group)[order])
    start = np.searchsorted(reach, line(boxes[:, 0], group))
    count = (np.searchsorted(left[order], line(boxes[:, 2], group), "right") - start).clip(min=0)
    ends = np.searchsorted(np.cumsum(count), np.arange(0, count.sum(), _PAIRS_PER_BLOCK), "right")
    top, bottom = others[order, 1], others[order, 3]
    for first, last in pairwise(np.unique([*ends, len(boxes)])):
        owner, other = concatenated_ranges(start[first:last], count[first:last])
        block = boxes[first:last]
        level = (top[other] < block[:, 3][owner]) & (bottom[other] > block[:, 1][owner])
        yield owner[level] + first, order[other[level]]


def overlapping(
    boxes: np.ndarray,
    group: np.ndarray,
    others: np.ndarray,
    other_group: np.ndarray,
    least: float = 0.0,
    measure: Measure = iou,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The index pairs whose `measure` is above `least`, and its values."""
    found = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for i, j in nearby_pairs(boxes, group, others, other_group):
        value = measure(boxes[i], others[j])
        found.append((i[value > least], j[value > least], value[value > least]))
    i, j, value = map(np.concatenate, zip(*found, strict=True))
    return i, j, value


def best_overlaps(
    boxes: np.ndarray,
    group: np.ndarray,
    others: np.ndarray,
    other_group: np.ndarray,
    measure: Measure = iou,
) -> tuple[np.ndarray, np.ndarray]:
    """For each box, the earliest other box of greatest overlap (or -1), and that overlap."""
    best, overlap = np.full(len(boxes), -1), np.zeros(len(boxes))
    for i, j in nearby_pairs(boxes, group, others, other_group):
        value = measure(boxes[i], others[j])
        starts = np.flatnonzero(np.diff(i, prepend=-1))
        overlap[i[starts]] = np.maximum.reduceat(value, starts)
        best[i[starts]] = np.minimum.reduceat(np.where(value == overlap[i], j, len(others)), starts)
    return np.where(overlap > 0, best, -1), overlap


def first_of_each(key: np.ndarray, *ranking: np.ndarray) -> np.ndarray:
    """For each value of `key`, the row that is least by `ranking`, and then the earliest."""
    order = np.lexsort((*reversed(ranking), key))
    return order[np.diff(key[order], prepend=-2) != 0]
