"""Resampling images, which are the independent unit; detections in one image are not.

A resample is a column of weights (I, B): how often each of the I images was drawn.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_WEIGHTS_PER_BLOCK = 1 << 24


class Interval(NamedTuple):
    """A figure with its confidence interval."""

    value: float
    low: float
    high: float

    def within(self, least: float, most: float) -> "Interval":
        """Return the interval cut at the figure's limits, which the shift for bias may cross."""
        return Interval(self.value, *np.clip([self.low, self.high], least, most))

    @property
    def excludes_zero(self) -> bool:
        return bool(self.low > 0 or self.high < 0)


def resamples(images: int, count: int, seed: int = 0) -> Iterator[np.ndarray]:
    """Yield blocks of (I, B) weights, with `count` columns in all."""
    rng, step = np.random.default_rng(seed), max(1, _WEIGHTS_PER_BLOCK // images)
    for start in range(0, count, step):
        draws = (rng.integers(images, size=images) for _ in range(min(step, count - start)))
        counts = np.array([np.bincount(draw, minlength=images) for draw in draws], np.float32)
        yield np.ascontiguousarray(counts.T)


def interval(
    value: float, resampled: np.ndarray, confidence: float = 0.95, images: int | None = None
) -> Interval:
    """Return the percentile interval, shifted by the resamples' bias: repeated images inflate AP.

    Args:
        value: the figure on the images as they are.
        resampled: (B,) the figure in each resample.
        images: their number. If given, the interval is widened as Student's is against the normal
            one, since a few images understate their own spread. One image then gives no bounds.
    """
    resampled = resampled[np.isfinite(resampled)]
    if not len(resampled):
        return Interval(value, np.nan, np.nan)
    if images == 1:
        return Interval(value, -np.inf, np.inf)
    upper = (1 + confidence) / 2
    reach = np.quantile(resampled, [1 - upper, upper]) - resampled.mean()
    if images is not None:
        from scipy.special import ndtri, stdtrit  # slow to import

        reach *= stdtrit(images - 1, upper) / ndtri(upper) * np.sqrt(images / (images - 1))
    return Interval(value, *(value + reach))


class Means:
    """Means of values that each belong to an image. It maps weights (I, B) to each mean's (B,).

    Args:
        samples: by name, the (N,) values and their (N,) images.
    """

    def __init__(self, samples: dict[str, tuple[np.ndarray, np.ndarray]], images: int) -> None:
        self._names = list(samples)
        sums = []
        for values, image in samples.values():
            sums += [np.bincount(image, values, images), np.bincount(image, minlength=images)]
        self._sums = np.array(sums)

    def __call__(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        sums = self._sums @ weights
        total, count = sums[::2], sums[1::2]
        return dict(zip(self._names, total / np.where(count, count, np.nan), strict=True))
