"""Which boxes overlap, without forming every pair."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from probdet.structures.boxes import iou
from probdet.structures.columns import concatenated_ranges
from probdet.structures.ordering import sort_order

Measure = Callable[[np.ndarray, np.ndarray], np.ndarray]

_PAIRS_PER_BLOCK = 1 << 16
_FAR = 1e6  # pixels; farther edges are looked up as if they were here


def nearby_pairs(
    boxes: np.ndarray, group: np.ndarray, others: np.ndarray, other_group: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Find the pairs of boxes that may overlap within a group, such as an image.

    Args:
        boxes, others: (N, 4) and (M, 4) corners in pixels.
        group, other_group: (N,) and (M,) whole numbers. Only boxes of one group are paired.

    Yields:
        Blocks of indices into `boxes` and into `others`, which include every overlapping pair. The
        first index ascends, and all of its pairs are in one block.
    """

    def line(x: np.ndarray, of: np.ndarray) -> np.ndarray:
        """Return positions on the groups' x axes, laid end to end."""
        return of * (4 * _FAR) + x.clip(-_FAR, _FAR)

    left = line(others[:, 0], other_group)
    order = np.argsort(left, kind="stable")
    reach = np.maximum.accumulate(line(others[:, 2], other_group)[order])
    start = np.searchsorted(reach, line(boxes[:, 0], group))
    count = (np.searchsorted(left[order], line(boxes[:, 2], group), "right") - start).clip(min=0)
    ends = np.searchsorted(np.cumsum(count), np.arange(0, count.sum(), _PAIRS_PER_BLOCK), "right")
    top, bottom = others[order, 1], others[order, 3]
    for first, last in pairwise(sorted({*ends.tolist(), len(boxes)})):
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
    """Find the pairs whose `measure` is above `least`; see `nearby_pairs` for the arguments.

    Returns:
        For P pairs, their (P,) indices into `boxes` and into `others`, and their (P,) overlaps.
    """
    blocks = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for i, j in nearby_pairs(boxes, group, others, other_group):
        value = measure(boxes.take(i, 0), others.take(j, 0))
        blocks.append((i[value > least], j[value > least], value[value > least]))
    i, j, value = map(np.concatenate, zip(*blocks, strict=True))
    return i, j, value


def best_overlaps(
    boxes: np.ndarray,
    group: np.ndarray,
    others: np.ndarray,
    other_group: np.ndarray,
    measure: Measure = iou,
) -> tuple[np.ndarray, np.ndarray]:
    """Find what each box overlaps most; see `nearby_pairs` for the arguments.

    Returns:
        The (N,) index into `others`, the earliest in a tie and -1 for none, and the (N,) overlap.
    """
    best, overlap = np.full(len(boxes), -1), np.zeros(len(boxes))
    for i, j in nearby_pairs(boxes, group, others, other_group):
        value = measure(boxes.take(i, 0), others.take(j, 0))
        starts = np.flatnonzero(np.diff(i, prepend=-1))
        overlap[i[starts]] = np.maximum.reduceat(value, starts)
        best[i[starts]] = np.minimum.reduceat(np.where(value == overlap[i], j, len(others)), starts)
    return np.where(overlap > 0, best, -1), overlap


def first_of_each(key: np.ndarray, *ranking: np.ndarray) -> np.ndarray:
    """Return, for each value of `key`, the row that is least by `ranking`, then the earliest."""
    order = sort_order(key, *ranking)
    return order[np.diff(key[order], prepend=-2) != 0]
