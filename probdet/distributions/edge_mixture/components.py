"""The parameters of edge mixtures, laid out for arithmetic, and the density that they give."""

import math
from typing import NamedTuple

import numpy as np

from probdet.distributions.normal import ROOT_TWO_PI


class Components(NamedTuple):
    """The mixtures' parameters, with the detections last.

    Attributes:
        regime_weight: (M, N).
        weight, shift, sigma: (K, M, 4, N).
    """

    regime_weight: np.ndarray
    weight: np.ndarray
    shift: np.ndarray
    sigma: np.ndarray

    def posterior(self, error: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Apply Bayes' rule to errors (4, N), in logs so that no distance underflows.

        Returns:
            The (N,) log density, each regime's (M, N) share of it, and each component's
            (K, M, 4, N) share of its edge's density within the regime.
        """
        z = (error - self.shift) / self.sigma
        with np.errstate(divide="ignore"):  # a weight may be 0
            by_edge, components = log_sum(np.log(self.weight / self.sigma) - z * z / 2)
            total, regimes = log_sum(np.log(self.regime_weight) + by_edge.sum(1))
        return total - 4 * math.log(ROOT_TWO_PI), regimes, components

    def marginals(self) -> list[np.ndarray]:
        """Return the (KM, 4, N) weight, shift and sigma of each edge's components in any regime."""
        arrays = self.weight * self.regime_weight[:, None], self.shift, self.sigma
        return [np.concatenate(array) for array in arrays]


def log_sum(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log of the sum of exp(logs) over the first axis, and each term's share of it."""
    peak = logs.max(0)
    terms = np.exp(logs - peak)
    total = terms.sum(0)
    return peak + np.log(total), terms / total


def choose(weights: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Turn numbers from 0 to 1 into indices along the first axis of `weights`."""
    return (uniform > weights.cumsum(0)[:-1]).sum(0)
