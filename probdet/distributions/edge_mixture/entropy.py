"""The entropy of edge mixtures, which has no closed form. Single precision is plenty for it."""

from functools import cache

import numpy as np

from probdet.distributions.edge_mixture.components import Components, choose, log_sum
from probdet.distributions.normal import ROOT_TWO_PI, normal_quantile

_NODES, _DRAWS = 6, 12
_LEAST_LOG = -60  # of a density; underflow is slow


def entropy(mixture: Components) -> np.ndarray:
    """Return the (N,) entropies, as H(X | regime) plus what X tells of the regime."""
    single = Components(*(array.astype(np.float32) for array in mixture))
    given_regime = np.einsum("mn,men->n", mixture.regime_weight, _edge_entropies(single))
    return given_regime + _regime_information(single)


@cache
def _gauss_hermite() -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights of a mean over the standard normal distribution."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
    return nodes[:, None, None, None].astype(np.float32), (weights / ROOT_TWO_PI).astype(np.float32)


@cache
def _latin_hypercube() -> tuple[np.ndarray, np.ndarray]:
    """Return (draws, 4, 1) each: uniform numbers that choose components, and normal ones."""
    strata = np.tile((np.arange(_DRAWS) + 0.5) / _DRAWS, (2, 4, 1))
    choices, positions = np.random.default_rng(0).permuted(strata, axis=2).mT[..., None]
    return choices.astype(np.float32), normal_quantile(positions).astype(np.float32)


def _edge_entropies(mixture: Components) -> np.ndarray:
    """Return the (M, 4, N) entropies of the edges within each regime.

    Components are added from the widest to the narrowest. Each then changes the entropy only where
    it lies itself, and smoothly at its own scale, which Gauss-Hermite quadrature needs.
    """
    order = np.argsort(-mixture.sigma, 0, kind="stable")
    weight, shift, sigma = (np.take_along_axis(array, order, 0) for array in mixture[1:])
    nodes, node_weight = _gauss_hermite()
    height = (weight / sigma / ROOT_TWO_PI).clip(min=1e-12)
    entropy = np.zeros(weight.shape[1:])
    for k in range(len(weight)):
        added = height[k] * np.exp(-nodes * nodes / 2)
        wider = 1e-12 * added
        for j in range(k):
            z = (shift[k] - shift[j]) / sigma[j] + sigma[k] / sigma[j] * nodes
            wider += height[j] * np.exp((z * z * -0.5).clip(_LEAST_LOG, 0))
        ratio = added / wider
        change = np.log(wider + added) + np.log1p(ratio) / ratio
        entropy -= weight[k] * np.tensordot(node_weight, change, 1)
    return entropy


def _regime_information(mixture: Components) -> np.ndarray:
    """Return the (N,) mutual information of box and regime, from a fixed Latin hypercube of draws.

    It lies between 0 and log M, so few draws are enough.
    """
    regime_weight, weight, shift, sigma = mixture
    choices, normal = _latin_hypercube()
    height, steepness = (weight / sigma).clip(min=1e-10), 0.5**0.5 / sigma
    log_regime, information = np.log(regime_weight.clip(min=1e-30)), _entropy_of(regime_weight)
    edges = np.arange(weight[0, 0].size).reshape(weight.shape[2:])
    for regime, share in enumerate(regime_weight):
        chosen = choose(weight[:, regime, None], choices) * edges.size + edges
        errors = shift[:, regime].take(chosen) + sigma[:, regime].take(chosen) * normal
        density, term = np.zeros((2, len(regime_weight), *errors.shape), np.float32)
        for k in range(len(weight)):  # over (M, draws, 4, N)
            np.subtract(errors, shift[k, :, None], out=term)
            term *= steepness[k, :, None]
            np.negative(np.square(term, out=term), out=term)
            np.exp(term.clip(_LEAST_LOG, 0, out=term), out=term)
            term *= height[k, :, None]
            density += term
        posterior = log_sum(log_regime[:, None] + np.log(density).sum(2))[1]
        information -= share * _entropy_of(posterior).mean(0)
    return information


def _entropy_of(shares: np.ndarray) -> np.ndarray:
    """Return the entropy of probabilities along the first axis."""
    return -(shares * np.log(shares.clip(min=1e-30))).sum(0)
