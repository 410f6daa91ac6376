"""Each edge's distribution function and its inverse, and which quantiles a region ends at."""

import numpy as np

from probdet.distributions.arrays import known_true, refine
from probdet.distributions.edge_mixture.components import Components, log_sum
from probdet.distributions.normal import ROOT_TWO_PI, normal_cdf, normal_quantile

_FAR = 30.0  # sigmas; products with a smaller density would underflow, which is slow
_REACHES = np.geomspace(1, 14, 10, dtype=np.float32)
_PRICE_OF_A_MISS, _SOFTNESS = 100, 0.3  # in units of reach


def cdf(mixture: Components, error: np.ndarray) -> np.ndarray:
    """Return the (N, 4) marginal distribution functions at `error` (4, N)."""
    weight, shift, sigma = mixture.marginals()
    return np.einsum("ken,ken->ne", weight, normal_cdf((error - shift) / sigma))


def quantile(mixture: Components, probability: np.ndarray) -> np.ndarray:
    """Return the (N, 4Q) errors at Q sets of probabilities (4Q, N), by Halley's method."""
    flat = (array.reshape(len(array), -1) for array in mixture.marginals())
    weight, shift, sigma = (np.tile(array, len(probability) // 4) for array in flat)
    # An upper quantile is a lower one of the mirror image.
    side = np.where(probability <= 0.5, 1.0, -1.0).reshape(-1)
    tail, shift = np.minimum(probability, 1 - probability).reshape(-1), shift * side
    of_components = shift + sigma * normal_quantile(tail)
    start = np.einsum("kn,kn->n", weight, of_components), of_components.min(0), of_components.max(0)
    given = _depth(tail), weight, shift, 1 / sigma
    error = side * refine(*start, given=given, step=_halley_step, limit=100)
    return error.reshape(len(probability), -1).T


def _depth(tail: np.ndarray) -> np.ndarray:
    """Return about how many sigmas out a tail starts. Where one component rules, it is linear."""
    return np.sqrt(-2 * np.log(tail))


def _halley_step(
    error: np.ndarray, low: np.ndarray, high: np.ndarray, target: np.ndarray, *marginals: np.ndarray
) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Return a better error and bracket for the `target` depth, and where that is reached."""
    weight, shift, inverse_sigma = marginals
    z = ((error - shift) * inverse_sigma).clip(-_FAR, _FAR)
    tail = np.einsum("kn,kn->n", weight, normal_cdf(z)).clip(max=1 - 1e-9)
    depth = _depth(tail)
    done = abs(depth - target) < 1e-6
    if known_true(done.all()):
        return (error, low, high), done
    low, high = np.where(depth > target, error, low), np.where(depth < target, error, high)

    height = np.exp(z * z * -0.5) * weight * inverse_sigma
    total = height.sum(0)
    hazard = total / (ROOT_TWO_PI * tail)
    newton = (depth - target) * depth / hazard
    bend = hazard * (1 / depth**2 - 1) - np.einsum("kn,kn->n", height, z * inverse_sigma) / total
    step = error + newton / (1 + newton * bend / 2).clip(0.5, 2)
    # Around a narrow component, longer steps could jump from end to end of the bracket for ever.
    middle = (low + high) / 2
    is_safe = (np.minimum(error, middle) < step) & (step < np.maximum(error, middle))
    return (np.where(done, error, np.where(is_safe, step, middle)), low, high), done


def tail_shares(mixture: Components) -> np.ndarray:
    """Return (N, 2, 4): how the lower and upper ends of the edges share what a region leaves out.

    Each end weighs its reach, in units of its edge's spread, against the tail beyond it. So it
    takes in a nearby component, and gives up a distant one of little weight. Each row sums to 4.
    Any shares would give true regions, so a logistic curve may stand in for the normal one.
    """
    weight, shift, sigma = (array.astype(np.float32) for array in mixture.marginals())
    mean = (weight * shift).sum(0)
    spread = (weight * np.hypot(shift - mean, sigma)).sum(0)
    peak = (weight * shift / sigma).sum(0) / (weight / sigma).sum(0)
    reach, steepness = _REACHES[:, None, None], 1.8 / sigma
    outward, tails = reach[:, None] * (spread * steepness), []
    for sign in (-1, 1):
        odds = np.exp((outward + sign * (peak - shift) * steepness).clip(-50, 50))
        tail = (weight / (1 + odds)).sum(1)
        preference = log_sum(-(reach + _PRICE_OF_A_MISS * tail) / _SOFTNESS)[1]
        tails.append((preference * tail).sum(0))
    shares = np.stack(tails).astype(float) + 1e-9
    return 4 * (0.9 * shares / shares.sum((0, 1)) + 0.1 / 8).transpose(2, 0, 1)
