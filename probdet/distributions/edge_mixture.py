"""A mixture of Gaussians on each edge: the family that calibration fits to real errors.

Real errors are heavy-tailed, lopsided and mostly on one edge, as when a box covers only the visible
part of an object. A detection is in one of M regimes, which let its edges go wrong together. Within
a regime the four edges are independent, and each is a mixture of K Gaussian components.

For speed, the arithmetic runs on arrays that have the N detections last, such as (K, M, 4, N).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import ClassVar, NamedTuple, Self

import numpy as np

from probdet.distributions.arrays import (
    known_true,
    normal_cdf,
    normal_quantile,
    refine,
    row_blocks,
)
from probdet.distributions.base import REGION_LEVELS, BoxDistribution, check_level
from probdet.distributions.energy import NODES, expected_norm

_ROOT_TWO_PI = math.sqrt(2 * math.pi)
_TINY = 1e-300
_ROWS_PER_BLOCK = 2048  # with fewer, threads would mostly wait for the interpreter
_ENTROPY_NODES, _ENTROPY_DRAWS = 6, 12
_LEAST_SINGLE_NODE = 0.01
_REACHES = np.geomspace(1, 14, 10, dtype=np.float32)
_PRICE_OF_A_MISS, _SOFTNESS = 100, 0.3  # in units of reach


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
            by_edge, components = _log_sum(np.log(self.weight / self.sigma) - z * z / 2)
            total, regimes = _log_sum(np.log(self.regime_weight) + by_edge.sum(1))
        return total - 4 * math.log(_ROOT_TWO_PI), regimes, components


@dataclass(frozen=True, eq=False)
class EdgeMixture(BoxDistribution):
    """A mixture over the true corners minus the detector's box.

    A region is an interval for each edge. What they may leave out is shared among their eight
    ends, and most of it goes to those where it saves the most width.

    Attributes:
        regime_weight: (N, M), summing to 1.
        weight: (N, M, 4, K), each component's share of its edge, summing to 1.
        shift, sigma: (N, M, 4, K), each component's mean and standard deviation in pixels.
        edge_levels: (N, 3), how much of their edges' distributions the four intervals must hold,
            as a geometric mean, to hold 50%, 90% and 95% of true boxes together. Without them,
            the edges count as independent.

    Example:
        >>> weight, shift, sigma = (
        ...     np.broadcast_to(values, (1, 1, 4, 3))
        ...     for values in ([0.7, 0.25, 0.05], [0.0, 1, 10], [1.0, 4, 20])
        ... )
        >>> mixture = EdgeMixture(np.zeros((1, 4)), np.ones((1, 1)), weight, shift, sigma)
        >>> mixture.energy_score(np.zeros((1, 4))).round(4)
        array([1.3168])
    """

    regime_weight: np.ndarray
    weight: np.ndarray
    shift: np.ndarray
    sigma: np.ndarray
    edge_levels: np.ndarray | None = None

    COLUMNS: ClassVar = {
        name: f"mixture_{name}"
        for name in ("regime_weight", "weight", "shift", "sigma", "edge_levels")
    }

    @classmethod
    def from_components(
        cls, box: np.ndarray, components: Components, edge_levels: np.ndarray | None = None
    ) -> Self:
        """Make a mixture from parameters that have the detections last."""
        regime_weight, *others = components
        arrays = (array.transpose(3, 1, 2, 0) for array in others)
        return cls(box, regime_weight.T, *arrays, edge_levels=edge_levels)  # type: ignore[misc]

    def invalid_rows(self) -> np.ndarray:
        shape = self.weight.shape
        if not (
            len(shape) == 4
            and shape[:3] == (*self.regime_weight.shape, 4)
            and shape == self.shift.shape == self.sigma.shape
            and self._edge_levels.shape[1:] == (len(REGION_LEVELS),)
        ):
            return np.ones(len(self), bool)
        valid = (self.weight >= 0) & (self.sigma > 0) & np.isfinite(self.sigma + self.shift)
        checks = (
            valid,
            self.regime_weight >= 0,
            abs(np.einsum("nmek->nme", self.weight) - 1) < 1e-3,
            abs(np.einsum("nm->n", self.regime_weight) - 1) < 1e-3,
            np.diff(self._edge_levels, prepend=0, append=1) > 0,
        )
        passed = [check.all(tuple(range(1, check.ndim))) for check in checks]
        return ~np.logical_and.reduce(passed)

    @property
    def calibrated(self) -> bool:
        return self.edge_levels is not None

    @cached_property
    def _components(self) -> Components:
        regime_weight = self.regime_weight.T.astype(float, order="C")
        weight, shift, sigma = (
            array.transpose(3, 1, 2, 0).astype(float, order="C")
            for array in (self.weight, self.shift, self.sigma)
        )
        # Files hold single precision, whose rounding the energy score's quadrature would magnify.
        return Components(
            regime_weight / regime_weight.sum(0), weight / weight.sum(0), shift, sigma
        )

    def _in_blocks(self, method: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
        """Call `method` on a few rows of the mixture and of `arrays` at a time."""
        blocks = row_blocks(len(self), _ROWS_PER_BLOCK)
        return np.concatenate(
            [method(self[rows]._components, *(a[rows].T for a in arrays)) for rows in blocks]
        )

    def sample(self, n: int, seed: int | None = None) -> np.ndarray:
        rng, mixture = np.random.default_rng(seed), self._components
        row, edge = np.arange(len(self)), np.arange(4)[:, None]
        regime = _choose(mixture.regime_weight[:, None, None], rng.random((n, 1, len(self))))
        component = _choose(mixture.weight[:, regime, edge, row], rng.random((n, 4, len(self))))
        chosen = component, regime, edge, row
        error = rng.normal(mixture.shift[chosen], mixture.sigma[chosen])
        return self.box + error.swapaxes(1, 2)

    def log_prob(self, boxes: np.ndarray) -> np.ndarray:
        errors = np.asarray(boxes) - self.box
        each_set = errors.reshape(math.prod(errors.shape[:-2]), len(self), 4)
        densities = [self._components.posterior(error.T)[0] for error in each_set]
        return np.reshape(densities, errors.shape[:-1])

    def energy_score(self, boxes: np.ndarray) -> np.ndarray:
        return self._in_blocks(_energy_score, boxes - self.box)

    def entropy(self) -> np.ndarray:
        """Return the (N,) entropies in nats. With no closed form, they are good to about 0.1."""
        return self._in_blocks(_entropy)

    def second_moments(self) -> np.ndarray:
        regime_weight, weight, shift, sigma = self._components
        mean = np.einsum("kmen,kmen->men", weight, shift)
        square = np.einsum("kmen,kmen->men", weight, shift * shift + sigma * sigma)
        moments = np.einsum("min,mjn->ijn", regime_weight[:, None] * mean, mean)
        for edge, moment in enumerate(np.einsum("mn,men->en", regime_weight, square)):
            moments[edge, edge] = moment
        return ((moments + moments.swapaxes(0, 1)) / 2).T.copy()

    def edge_cdf(self, boxes: np.ndarray) -> np.ndarray:
        return self._in_blocks(_cdf, boxes - self.box)

    def edge_quantile(self, probability: float | np.ndarray) -> np.ndarray:
        return self.box + self._in_blocks(_quantile, probability + np.zeros_like(self.box))

    def corner_cdf(self, row: int, corner: int, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        def by_regime(edge: int, position: np.ndarray) -> np.ndarray:
            error = position[:, None, None] - self.box[row, edge]
            z = (error - self.shift[row, :, edge]) / self.sigma[row, :, edge]
            return (self.weight[row, :, edge] * normal_cdf(z)).sum(-1)

        return (by_regime(2 * corner + 1, y) * self.regime_weight[row]) @ by_regime(2 * corner, x).T

    @property
    def _edge_levels(self) -> np.ndarray:
        if self.edge_levels is None:
            return np.tile(np.array(REGION_LEVELS) ** 0.25, (len(self), 1))
        return self.edge_levels

    def _level_map(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (N, 3) knots on the Gumbel scale: the regions' levels, and the edges' levels."""
        edges = to_gumbel(self._edge_levels.astype(float))
        return to_gumbel(np.array(REGION_LEVELS)) + np.zeros_like(edges), edges

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        check_level(level)
        edge_level = from_gumbel(_interpolate(to_gumbel(np.array(level)), *self._level_map()))
        # The edges' powers sum to 4, so independent edges would hold with edge_level ** 4.
        power = self._tail_shares.sum(0)
        outside = (1 - edge_level[:, None] ** power).clip(min=1e-10)
        below, above = outside * self._tail_shares / power
        return self.edge_quantile(below), self.edge_quantile(1 - above)

    @cached_property
    def _tail_shares(self) -> np.ndarray:
        return self._in_blocks(_tail_shares).swapaxes(0, 1)

    def edge_level(self, boxes: np.ndarray) -> np.ndarray:
        """Return the (N,) least level of the edges at which their intervals hold `boxes` (N, 4)."""
        cdf, power = self.edge_cdf(boxes), self._tail_shares.sum(0)
        outside = (np.stack([cdf, 1 - cdf]) * power / self._tail_shares).min(0)
        return ((1 - outside).clip(0, 1) ** (1 / power)).max(1)

    def region_level(self, boxes: np.ndarray) -> np.ndarray:
        regions, edges = self._level_map()
        return from_gumbel(_interpolate(to_gumbel(self.edge_level(boxes)), edges, regions))


def to_gumbel(level: np.ndarray) -> np.ndarray:
    """Return -log(-log level). On this scale, the level of independent edges is a fixed shift."""
    return -np.log(-np.log(level.clip(1e-15, 1 - 1e-15)))


def from_gumbel(value: np.ndarray) -> np.ndarray:
    """Return the inverse of `to_gumbel`."""
    return np.exp(-np.exp(-value))


def _interpolate(x: np.ndarray, knots: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Interpolate linearly between each row's knots (N, 3), and with a slope of 1 beyond them."""
    x = x + np.zeros_like(knots[:, 0])
    passed = ((x[:, None] - knots[:, :-1]) / np.diff(knots)).clip(0, 1)
    return values[:, 0] + (passed * np.diff(values)).sum(1) + x - x.clip(knots[:, 0], knots[:, -1])


def _log_sum(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log of the sum of exp(logs) over the first axis, and each term's share of it."""
    peak = logs.max(0)
    terms = np.exp(logs - peak)
    total = terms.sum(0)
    return peak + np.log(total), terms / total


def _choose(weights: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Turn numbers from 0 to 1 into indices along the first axis of `weights`."""
    return (uniform > weights.cumsum(0)[:-1]).sum(0)


def _marginals(mixture: Components) -> list[np.ndarray]:
    """Return the weight, shift and sigma of each edge's components in any regime, (KM, 4, N)."""
    arrays = mixture.weight * mixture.regime_weight[:, None], mixture.shift, mixture.sigma
    return [np.concatenate(array) for array in arrays]


def _cdf(mixture: Components, error: np.ndarray) -> np.ndarray:
    """Return the (N, 4) marginal distribution functions at `error` (4, N)."""
    weight, shift, sigma = _marginals(mixture)
    return np.einsum("ken,ken->ne", weight, normal_cdf((error - shift) / sigma))


def _quantile(mixture: Components, probability: np.ndarray) -> np.ndarray:
    """Return the (N, 4) errors at `probability` (4, N), by Newton's method within a bracket."""
    weight, shift, sigma = (array.reshape(len(array), -1) for array in _marginals(mixture))
    target = normal_quantile(probability).reshape(-1)
    of_components = shift + sigma * target
    start = np.einsum("kn,kn->n", weight, of_components), of_components.min(0), of_components.max(0)
    error = refine(*start, given=(target, weight, shift, sigma), step=_newton_step, limit=60)
    return error.reshape(4, -1).T


def _newton_step(
    error: np.ndarray, low: np.ndarray, high: np.ndarray, target: np.ndarray, *marginals: np.ndarray
) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Return a better error and bracket for the probit `target`, and where it is reached."""
    weight, shift, sigma = marginals
    z = (error - shift) / sigma
    cdf = np.einsum("kn,kn->n", weight, normal_cdf(z))
    probit = normal_quantile(cdf.clip(_TINY, 1 - 1e-16))  # linear where one component rules
    done = abs(probit - target) < 1e-6
    if known_true(done.all()):
        return (error, low, high), done
    low, high = np.where(probit < target, error, low), np.where(probit > target, error, high)
    height = np.exp(np.maximum(z * z * -0.5, -700)) / sigma  # underflow is slow
    slope = np.einsum("kn,kn->n", weight, height) * np.exp(probit * probit / 2)
    step = error - (probit - target) / slope.clip(min=1e-250)
    inside = (low < step) & (step < high)
    return (np.where(done, error, np.where(inside, step, (low + high) / 2)), low, high), done


def _tail_shares(mixture: Components) -> np.ndarray:
    """Return (N, 2, 4): how the lower and upper ends of the edges share what a region leaves out.

    Each end weighs its reach, in units of its edge's spread, against the tail beyond it. So it
    takes in a nearby component, and gives up a distant one of little weight. Each row sums to 4.
    Any shares would give true regions, so a logistic curve may stand in for the normal one.
    """
    weight, shift, sigma = (array.astype(np.float32) for array in _marginals(mixture))
    mean = (weight * shift).sum(0)
    spread = (weight * np.hypot(shift - mean, sigma)).sum(0)
    peak = (weight * shift / sigma).sum(0) / (weight / sigma).sum(0)
    reach = _REACHES[:, None, None]
    tails = []
    for sign in (-1, 1):
        z = sign * ((peak + sign * reach * spread)[:, None] - shift) / sigma
        tail = (weight / (1 + np.exp((1.8 * z).clip(-50, 50)))).sum(1)
        preference = _log_sum(-(reach + _PRICE_OF_A_MISS * tail) / _SOFTNESS)[1]
        tails.append((preference * tail).sum(0))
    shares = np.stack(tails).astype(float) + 1e-9
    return 4 * (0.9 * shares / shares.sum((0, 1)) + 0.1 / 8).transpose(2, 0, 1)


def _energy_score(mixture: Components, error: np.ndarray) -> np.ndarray:
    """Return the (N,) energy scores of errors (4, N)."""
    regime_weight, weight, shift, sigma = mixture
    variance, regimes = sigma * sigma, range(len(regime_weight))
    score = np.zeros(error.shape[1])
    for m in regimes:
        score += regime_weight[m] * _mean_norm(weight[:, m], shift[:, m] - error, variance[:, m])

    # X - X' is a mixture over pairs: weights multiply, shifts subtract and variances add.
    for m, other in combinations_with_replacement(regimes, 2):
        count = np.ones((len(weight), len(weight)))
        if m == other:  # a pair then counts as its reverse does
            count = np.triu(count) + np.triu(count, 1)
        first, second = count.nonzero()
        distance = _mean_norm(
            count[first, second, None, None] * weight[first, m] * weight[second, other],
            shift[first, m] - shift[second, other],
            variance[first, m] + variance[second, other],
        )
        score -= regime_weight[m] * regime_weight[other] * distance * (0.5 if m == other else 1)
    return score


def _mean_norm(weight: np.ndarray, shift: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return E|Z|, (N,), where each of Z's four independent edges is a mixture (K, 4, N)."""
    square = shift * shift
    # Near E|Z| itself. The root mean square would put the nodes at a rare, wide component.
    scale = np.einsum("ken,ken->n", weight, np.sqrt(square + variance)) / 2
    relative = weight, square / scale**2, variance / scale**2
    # Only where the transform is very near 1 does single precision lose its distance from 1.
    low, high = np.split(NODES, [NODES.searchsorted(_LEAST_SINGLE_NODE)])
    single = (array.astype(np.float32) for array in (high, *relative))
    transform = np.concatenate([_transform(low, *relative), _transform(*single)])
    return scale * expected_norm(1 - transform.T)


def _transform(
    nodes: np.ndarray, weight: np.ndarray, square: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """Return E exp(-t |Z|^2) for each t of `nodes`, as (nodes, N). `square` is the shift's."""
    # Each component gives sqrt(d / t) exp(-d square), with d = 1 / (1 / t + 2 variance).
    inverse_nodes = 1 / nodes[:, None, None]
    by_edge, d, term = np.zeros((3, len(nodes), *weight.shape[1:]), nodes.dtype)
    for share, exponent, spread in zip(weight, -square, 2 * variance, strict=True):
        np.divide(1, np.add(inverse_nodes, spread, out=d), out=d)
        np.multiply(d, exponent, out=term)
        np.exp(np.maximum(term, -20, out=term), out=term)  # underflow is slow
        term *= np.sqrt(d, out=d)
        term *= share
        by_edge += term
    by_edge *= np.sqrt(inverse_nodes)
    return by_edge.prod(1)


def _entropy(mixture: Components) -> np.ndarray:
    """Return the (N,) entropies, as H(X | regime) plus what X tells of the regime."""
    given_regime = np.einsum("mn,men->n", mixture.regime_weight, _edge_entropies(mixture))
    return given_regime + _regime_information(mixture)


def _edge_entropies(mixture: Components) -> np.ndarray:
    """Return the (M, 4, N) entropies of the edges within each regime.

    Components are added from the widest to the narrowest. Each then changes the entropy only where
    it lies itself, and smoothly at its own scale, which Gauss-Hermite quadrature needs.
    """
    order = np.argsort(-mixture.sigma, 0)
    weight, shift, sigma = (np.take_along_axis(array, order, 0) for array in mixture[1:])
    height = (weight / sigma / _ROOT_TWO_PI).clip(min=1e-30)
    nodes, node_weight = np.polynomial.hermite_e.hermegauss(_ENTROPY_NODES)
    nodes, entropy = nodes[:, None, None, None], np.zeros(weight.shape[1:])
    for k in range(len(weight)):
        points, added = shift[k] + sigma[k] * nodes, height[k] * np.exp(-nodes * nodes / 2)
        wider = np.full(points.shape, 1e-100)
        for j in range(k):
            wider += height[j] * np.exp(-0.5 * ((points - shift[j]) / sigma[j]) ** 2)
        change = np.log(wider + added) + np.log1p(added / wider) * wider / added
        entropy -= weight[k] * np.tensordot(node_weight / _ROOT_TWO_PI, change, 1)
    return entropy


def _regime_information(mixture: Components) -> np.ndarray:
    """Return the (N,) mutual information of box and regime, from a fixed Latin hypercube of draws.

    It lies between 0 and log M, so few draws are enough.
    """
    from scipy.special import entr

    strata = np.tile((np.arange(_ENTROPY_DRAWS) + 0.5) / _ENTROPY_DRAWS, (2, 4, 1))
    choices, positions = np.random.default_rng(0).permuted(strata, axis=2).mT[..., None]
    edge, row = np.arange(4)[:, None], np.arange(mixture.weight.shape[-1])
    information = entr(mixture.regime_weight).sum(0)
    # Single precision is plenty here, and several times as fast.
    regime_weight, weight, shift, sigma = (array.astype(np.float32) for array in mixture)
    with np.errstate(divide="ignore"):  # a weight may be 0
        log_regime, log_height = np.log(regime_weight), np.log(weight / sigma)
    for regime, share in enumerate(regime_weight):
        chosen = _choose(mixture.weight[:, regime, None], choices), regime, edge, row
        errors = shift[chosen] + sigma[chosen] * normal_quantile(positions).astype(np.float32)
        z = (errors - shift[:, :, None]) / sigma[:, :, None]  # (K, M, draws, 4, N)
        logs = log_height[:, :, None] - z * z / 2
        peak = logs.max(0)
        by_edge = peak + np.log(np.exp((logs - peak).clip(min=-60)).sum(0))
        posterior = _log_sum(log_regime[:, None] + by_edge.sum(2))[1]
        information -= share * entr(posterior).sum(0).mean(0)
    return information
