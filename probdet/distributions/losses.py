"""Training losses for Gaussian boxes.

Each maps a mean (N, 4), a Cholesky factor (N, 4, 4) and a target (N, 4) to (N,), unreduced.
"""

from collections.abc import Callable

from probdet.distributions.arrays import Array, detach
from probdet.distributions.energy import energy_score
from probdet.distributions.gaussian import covariance_of, negative_log_likelihood

Loss = Callable[[Array, Array, Array], Array]


def energy_loss(mean: Array, factor: Array, target: Array) -> Array:
    return energy_score(mean, covariance_of(factor), target)


def nll_loss(mean: Array, factor: Array, target: Array) -> Array:
    return negative_log_likelihood(mean - target, factor)


def moment_matching_loss(mean: Array, factor: Array, target: Array) -> Array:
    """|r|_1 + |S - r r'|_F^2 / |S|_F, with r r' and the divisor detached (Feng et al. 2019).

    The plain Frobenius distance would find a median of r r' and so too small a variance. The
    square finds the mean, and the divisor keeps its gradient from vanishing with sigma^4.
    """
    residual, covariance = mean - target, covariance_of(factor)
    fixed = detach(residual)
    squared_distance = ((covariance - fixed[..., :, None] * fixed[..., None, :]) ** 2).sum((-2, -1))
    return abs(residual).sum(-1) + squared_distance / (detach(covariance) ** 2).sum((-2, -1)) ** 0.5


LOSSES: dict[str, Loss] = {"energy": energy_loss, "nll": nll_loss, "dmm": moment_matching_loss}
