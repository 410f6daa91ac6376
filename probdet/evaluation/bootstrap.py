"""Resampling images, which are the independent unit; detections in one image are not.

A resample is a column of weights (I, B): how often each of the I images was drawn.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from probdet.data import Aligned, GroundTruth

_WEIGHTS_PER_BLOCK = 1 << 21
_RECALLS = np.linspace(0, 1, 101)


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def resamples(images: int, count: int, seed: int = 0) -> Iterator[np.ndarray]:
    """Blocks of (I, B) weights, `count` columns in all."""
    rng, step = np.random.default_rng(seed), max(1, _WEIGHTS_PER_BLOCK // images)
    for start in range(0, count, step):
        draws = (rng.integers(images, size=images) for _ in range(min(step, count - start)))
        yield np.stack([np.bincount(d, minlength=images) for d in draws], 1).astype(np.float32)


def interval(value: float, resampled: np.ndarray, confidence: float = 0.95) -> Interval:
    """Percentiles, shifted by the resamples' bias: repeated images inflate AP in all of them."""
    resampled = resampled[np.isfinite(resampled)]
    if not len(resampled):
        return Interval(value, np.nan, np.nan)
    tails = np.quantile(resampled, [(1 - confidence) / 2, (1 + confidence) / 2])
    return Interval(value, *(value + (tails - resampled.mean())))


class Mean:
    """The mean of values that belong to images."""

    def __init__(self, values: np.ndarray, image: np.ndarray, images: int) -> None:
        self._sums = np.stack([np.bincount(image, w, images) for w in (values, None)])

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        total, count = self._sums @ weights
        return total / np.where(count, count, np.nan)


class AveragePrecision:
    """AP at one IoU threshold. Matching does not change with the weights, so it is done once.

    Args:
        ranked: from `rank_by_class`.
        objects: those to be found.
        counts, correct: masks over the detections.
        sampled: read precision at COCO's 101 recalls, not at all of them.
    """

    def __init__(
        self,
        found: Aligned,
        ranked: list[np.ndarray],
        objects: GroundTruth,
        counts: np.ndarray,
        correct: np.ndarray,
        sampled: bool,
    ) -> None:
        images, classes = len(objects.images), len(objects.classes)
        self._sampled, self._classes = sampled, []
        self._objects = _counts(objects.label, objects.image, (classes, images))
        for label, rows in enumerate(ranked):
            rows = rows[counts[rows]]
            hit, image = correct[rows], found.image[rows]
            if hit.any():
                # For each hit, how many detections of each image came since the hit before.
                step = np.cumsum(hit) - hit
                since = _counts(
                    step[step < hit.sum()], image[step < hit.sum()], (hit.sum(), images)
                )
                self._classes.append((label, image[hit], since))

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        objects = self._objects @ weights
        total = np.zeros(weights.shape[1])
        for label, hit_image, since in self._classes:
            hits = weights[hit_image].cumsum(0)
            precision = hits / (since @ weights).cumsum(0).clip(min=1)
            envelope = np.maximum.accumulate(precision[::-1])[::-1]
            recall = hits / objects[label].clip(min=1).astype(float)
            if self._sampled:
                last = (recall * 100 + 1e-9).astype(np.int32)
                recall = (last + (_RECALLS[last] <= recall)) / len(_RECALLS)
            total += np.einsum("hb,hb->b", envelope, np.diff(recall, axis=0, prepend=0))
        present = (objects > 0).sum(0)
        return total / np.where(present, present, np.nan)


def _counts(row: np.ndarray, column: np.ndarray, shape: tuple[int, int]) -> Any:
    from scipy.sparse import csr_array  # slow to import, and only AP needs it

    return csr_array((np.ones(len(row), np.float32), (row, column)), shape=shape)
