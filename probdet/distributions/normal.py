"""The standard normal distribution, for NumPy arrays and exported graphs alike.

ONNX's Erf has single precision, and so no digits left in the tails, and SciPy takes longer to
import than most evaluations take. So both functions are polynomials, with nine digits right.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from probdet.distributions.arrays import Array

ROOT_TWO_PI = math.sqrt(2 * math.pi)

_DEGREE = 16
_LARGEST_Z = 37.5  # a tail beyond it is less than the least normal double


def normal_cdf(z: Array) -> Array:
    """Return the distribution function, in double precision."""
    distance = abs(z).clip(0, _LARGEST_Z)
    tail = _interpolated(_scaled_tail, 3 / (3 + distance), 3 / (3 + _LARGEST_Z), 1)
    tail *= np.exp(distance * distance * -0.5)
    return abs((z > 0) - tail)


def normal_quantile(probability: Array) -> Array:
    """Return the inverse of `normal_cdf`."""
    log_depth = np.log(-np.log(np.minimum(probability, 1 - probability)))
    z = _interpolated(_beyond, log_depth, math.log(math.log(2)), math.log(_LARGEST_Z**2 / 2))
    return np.where(probability < 0.5, -z, z)


def _scaled_tail(nearness: float) -> float:
    z = 3 / nearness - 3
    return math.erfc(z / math.sqrt(2)) / 2 * math.exp(z * z / 2)


def _beyond(log_depth: float) -> float:
    from statistics import NormalDist

    return -NormalDist().inv_cdf(math.exp(-math.exp(log_depth)))


def _interpolated(function: Callable[[float], float], x: Array, low: float, high: float) -> Array:
    """Return `function(x)` through its Chebyshev interpolant from `low` to `high`."""
    position = (x - (low + high) / 2) * (2 / (high - low))
    first, *middle, last = _coefficients(function, low, high)
    result = first * position
    for coefficient in middle:
        result += coefficient
        result *= position
    return result + last


@cache
def _coefficients(function: Callable[[float], float], low: float, high: float) -> list[float]:
    nodes = np.cos(np.pi * (np.arange(_DEGREE + 1) + 0.5) / (_DEGREE + 1))
    values = [function(x) for x in (low + high + nodes * (high - low)) / 2]
    return np.linalg.solve(np.vander(nodes), values).tolist()
