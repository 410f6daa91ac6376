"""The energy score of edge mixtures, by the integral that `distributions.energy` describes.

Within a regime the edges are independent, so the transform is a product over them.
"""

from itertools import combinations_with_replacement

import numpy as np

from probdet.distributions.edge_mixture.components import Components
from probdet.distributions.energy import quadrature

# These nodes reach far down, to where a rare and wide component still counts.
_NODES, _WEIGHTS = quadrature(5, -1.9, 1.6, 20)
# Only where the transform is very near 1 does single precision lose its distance from 1.
_IS_LOW = _NODES < 1e-3


def energy_score(mixture: Components, error: np.ndarray) -> np.ndarray:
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
    single = (array.astype(np.float32) for array in (_NODES[~_IS_LOW], *relative))
    transform = np.concatenate([_transform(_NODES[_IS_LOW], *relative), _transform(*single)])
    return scale * (_WEIGHTS @ (1 - transform))


def _transform(
    nodes: np.ndarray, weight: np.ndarray, square: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """Return E exp(-t |Z|^2) for each t of `nodes`, as (nodes, N). `square` is the shift's."""
    # Each component gives exp(-square / d) / sqrt(d t), with d = 1 / t + 2 variance.
    inverse_nodes = 1 / nodes[:, None, None]
    by_edge, d, term = np.zeros((3, len(nodes), *weight.shape[1:]), nodes.dtype)
    for share, exponent, spread in zip(weight, -square, 2 * variance, strict=True):
        np.divide(exponent, np.add(inverse_nodes, spread, out=d), out=term)
        np.exp(term.clip(-30, 0, out=term), out=term)  # underflow is slow
        term *= np.divide(share, np.sqrt(d, out=d), out=d)
        by_edge += term
    by_edge *= np.sqrt(inverse_nodes)
    return by_edge.prod(1)
