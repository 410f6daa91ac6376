"""Means, intervals and tests for groups of detections, with images as the independent unit.

Detections in one image go wrong together, so a group counts for fewer observations than it has
detections. How many fewer is measured from the images' totals, with no resampling.

Shapes: N detections, G groups, and C cells. A cell is one group's detections in one image.
"""

import math
from typing import NamedTuple

import numpy as np

# Student's 97.5% quantile as a series in 1 / degrees of freedom. From two, it is within 1%.
_STUDENT_SERIES = (1.959964, 2.372271, 2.822499, 2.555850, 1.589534)
_FEWEST_IMAGES = 3  # for an interval
_TINY = 1e-12


class Estimate(NamedTuple):
    """Each group's figure and the limits of its 95% interval, (G,) each, or NaN if undefined."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def of(self, group: int) -> dict[str, float]:
        """Return one group's `value`, `low` and `high`."""
        return {name: float(column[group]) for name, column in self._asdict().items()}


class Groups:
    """Detections divided into groups.

    Args:
        group: (N,) each detection's group, from 0.
        image: (N,) each detection's image, from 0.
        groups: G, the number of groups. Some may be empty.

    Attributes:
        count, images: (G,) how many detections each group has, and in how many images.
    """

    def __init__(self, group: np.ndarray, image: np.ndarray, groups: int) -> None:
        cells, self._cell = np.unique(image.astype(np.int64) * groups + group, return_inverse=True)
        self._groups, self._cell_group = groups, cells % max(groups, 1)
        self._cell_count = np.bincount(self._cell)
        self.count = np.bincount(group, minlength=groups)
        self.images = np.bincount(self._cell_group, minlength=groups)
        # Images of unequal sizes tell as much as this many of one size (Kish's formula).
        self._even_images = _ratio(self.count**2.0, self._by_group(self._cell_count**2.0))

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Return the (G,) means of `values` (N,)."""
        return _ratio(self._by_group(self._by_cell(values)), self.count)

    def positive_mean(self, values: np.ndarray) -> Estimate:
        """Estimate the means of positive `values` (N,), on a logarithmic scale for their skew."""
        mean, variance = self._mean_and_variance(values)
        reach = self._student_quantile() * np.sqrt(variance) / mean.clip(min=_TINY)
        return Estimate(mean, mean * np.exp(-reach), mean * np.exp(reach))

    def share(self, happened: np.ndarray) -> Estimate:
        """Estimate the shares of ones in `happened` (N,), by Wilson's interval.

        The interval is that of as many independent detections as would vary as much. Where all
        outcomes are the same, nothing shows how they vary, so each image counts as one.
        """
        share, variance = self._mean_and_variance(happened)
        spread = share * (1 - share)
        independent = np.minimum(spread / variance.clip(min=_TINY), self.count)
        independent = np.where(spread > 0, independent, self._even_images)
        weight = self._student_quantile() ** 2 / independent
        centre = (share + weight / 2) / (1 + weight)
        reach = np.sqrt(weight * spread + weight**2 / 4) / (1 + weight)
        # With too few images the limits are NaN, and the interval is the whole range.
        low, high = np.fmax(centre - reach, 0), np.fmin(centre + reach, 1)
        return Estimate(share, np.minimum(low, share), np.maximum(high, share))

    def chance_of_shortfall(self, happened: np.ndarray, stated: np.ndarray | float) -> np.ndarray:
        """Return the (G,) one-sided p-values of as few ones as `happened` (N,) has, or fewer.

        This is a binomial test on the effective number of detections. That number is measured
        from errors about the stated probabilities, not about the observed share, so that an image
        in which everything fails counts as a single failure.

        Args:
            happened: (N,) ones and zeros.
            stated: (N,) the probability that each was given, or one for all.
        """
        errors = np.subtract(happened, stated, dtype=float)
        together = self._by_group(self._by_cell(errors) ** 2)
        apart = self._by_group(self._by_cell(errors**2))
        trials = self.count / (together / apart.clip(min=_TINY)).clip(min=1)
        observed = self.mean(happened)
        expected = (observed - self.mean(errors)).clip(_TINY, 1 - _TINY)

        # The root of the likelihood ratio is close to normal far into the binomial's tails. Half
        # an event is added because counts are whole numbers.
        share = np.minimum(observed + _ratio(np.full(self._groups, 0.5), trials), expected)
        divergence = share * np.log(share / expected)
        divergence += (1 - share) * np.log((1 - share) / (1 - expected))
        tails = [math.erfc(root) / 2 for root in np.sqrt(trials * divergence.clip(min=0))]
        return np.where(share == expected, 1.0, tails)

    def _mean_and_variance(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (G,) means, and their variances over draws of images."""
        totals = self._by_cell(values)
        mean = _ratio(self._by_group(totals), self.count)
        squares = self._by_group((totals - self._cell_count * mean[self._cell_group]) ** 2)
        small_sample = _ratio(self._even_images, self._even_images - 1)
        return mean, small_sample * _ratio(squares, self.count**2.0)

    def _student_quantile(self) -> np.ndarray:
        freedom = np.where(self._even_images >= _FEWEST_IMAGES, self._even_images - 1, np.nan)
        return np.polyval(_STUDENT_SERIES[::-1], 1 / freedom)

    def _by_cell(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._cell, values)

    def _by_group(self, cell_values: np.ndarray) -> np.ndarray:
        return np.bincount(self._cell_group, cell_values, self._groups)


def _ratio(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return total / np.where(count > 0, count, np.nan)
