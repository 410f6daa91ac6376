"""From a detection's inputs to a distribution over its true box.

Two families compete on held-out images: an edge mixture, and a Gaussian that keeps the detector's
own correlations. The winner's regions and covariance are then set on its held-out errors.
Shapes: N detections, F inputs, M regimes, K components.
"""

import math

import msgspec
import numpy as np

from probdet.calibration.recalibration.examples import Sample
from probdet.calibration.recalibration.inputs import (
    CONSTANT,
    INPUTS,
    OUTWARD,
    SCORE,
    SCORE_LOGIT,
    SIZE_ACROSS,
    WEAKEST_SCORE,
    Detections,
)
from probdet.calibration.recalibration.network import (
    STAGES,
    Examples,
    Network,
    Weights,
    fit_in_stages,
    new_weights,
    prior,
)
from probdet.distributions import REGION_LEVELS, BoxDistribution, EdgeMixture, Gaussian
from probdet.distributions.edge_mixture import Components, from_gumbel, to_gumbel
from probdet.distributions.gaussian import GAUSSIAN_RADII
from probdet.distributions.moments import scale_covariance

# An edge's first component sits on the image's border, where the boxes of cut-off objects end.
REGIMES, COMPONENTS = 2, 4
_SHIFT_UNIT = 0.2  # box sizes for each unit of output
_LOG_SIGMA = (-6.5, 1.0)  # limits, in box sizes
_BORDER_UNIT = 60.0  # pixels that stand for a box size on the border, so that sigma reaches 0.1 px
_PLAIN_SIGMA = 0.1  # in box sizes: where a Gaussian starts without a given covariance
_GATE_HOLDS = 0.93  # the share of true boxes that the 95% chi-square gate must hold, at least
_ALLOWANCE = 0.04  # nats
_LEVEL_RIDGE = 40.0
_ROWS_PER_OBSERVATION = 4  # a detection occurs about twice, and errors cluster in images


class MixtureModel(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="edge_mixture"):
    """Gives an `EdgeMixture`.

    Attributes:
        network: gives the mixture's parameters for each edge.
        levels: (3, 5) weights of `_level_inputs`, which give the edges' levels on the Gumbel scale.
        inflation: what the second moments are multiplied by, to give the covariance.
    """

    network: Network
    levels: list[list[float]]
    inflation: float

    def __call__(
        self, detections: Detections, inputs: np.ndarray
    ) -> tuple[EdgeMixture, np.ndarray]:
        """Return the distribution and its (N, 4, 4) covariances, from inputs (F, 4, N)."""
        outputs = self.network(inputs, detections.label)
        levels = np.maximum.accumulate(np.array(self.levels) @ _level_inputs(inputs))
        levels = from_gumbel(levels.clip(-2, 12) + [[0], [0.01], [0.02]])  # strictly rising
        mixture = _mixture(detections, outputs, levels.T)
        return mixture, self.inflation * mixture.second_moments()


class GaussianModel(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag="gaussian"):
    """Gives a `Gaussian`.

    Attributes:
        network: gives the log of a factor for each edge's sigma.
        radii: the Mahalanobis radii that held 50%, 90% and 95% of true boxes.
        inflation: what the fitted covariance is multiplied by. The radii allow for it.
    """

    network: Network
    radii: tuple[float, float, float]
    inflation: float

    def __call__(self, detections: Detections, inputs: np.ndarray) -> tuple[Gaussian, np.ndarray]:
        """Return the distribution and its (N, 4, 4) covariances, from inputs (F, 4, N)."""
        outputs = self.network(inputs, detections.label)
        covariance = self.inflation * _gaussian(detections, outputs).covariance
        return Gaussian(detections.box, covariance, radii=self.radii), covariance


BoxModel = MixtureModel | GaussianModel


def fit_box_model(
    detections: Sample,
    examples: Examples,
    confident: np.ndarray,
    classes: int,
) -> tuple[BoxModel, dict[str, float]]:
    """Fit both families, and keep the one with the lower held-out negative log likelihood.

    Args:
        detections, examples: detections that are on an object, whose corners are the targets.
        confident: a mask of those that users will act on, for which the covariance is checked.
        classes: how many the detector has.

    Returns:
        The model, and each family's held-out loss in nats, named with the capacity that it reached.
    """
    true_boxes, thresholded = examples.target, detections.thresholded[confident]
    start = prior()["boxes"].weights
    mixture = fit_in_stages(
        start, mixture_examples(detections, examples), mixture_loss, classes, allowance=_ALLOWANCE
    )
    gaussian = fit_in_stages(
        new_weights(INPUTS, 1, np.zeros(1)),
        _gaussian_examples(detections, examples),
        _gaussian_loss,
        classes,
        STAGES[:2],
    )
    losses = {
        "gaussian": gaussian.losses[gaussian.stage],
        f"edge_mixture ({mixture.stage})": mixture.losses[mixture.stage],
    }

    if losses["gaussian"] == min(losses.values()):
        held_out = _gaussian(detections, gaussian.held_out)[confident]
        inflation = _inflation(held_out, true_boxes[confident], thresholded)
        distance = held_out.mahalanobis(true_boxes[confident]) / math.sqrt(inflation)
        radii = _quantile(distance, REGION_LEVELS) + [1e-6, 2e-6, 3e-6]  # strictly rising
        return GaussianModel(gaussian.network, tuple(radii.tolist()), inflation), losses

    held_mixture = _mixture(detections, mixture.held_out)
    needed = to_gumbel(held_mixture.edge_level(true_boxes))
    inputs = _level_inputs(examples.inputs.transpose(1, 2, 0))
    levels = [_quantile_regression(inputs, needed, examples.weight, p) for p in REGION_LEVELS]
    inflation = _inflation(held_mixture[confident], true_boxes[confident], thresholded)
    return MixtureModel(mixture.network, levels, inflation), losses


def new_mixture_weights(hidden: int) -> Weights:
    """Return untrained weights whose components differ in scale and in shift."""
    bias = np.zeros((3 * COMPONENTS + 1, REGIMES))
    looseness = np.linspace(0, 1, REGIMES)
    bias[0] = -2
    bias[COMPONENTS : 2 * COMPONENTS] = np.outer([0, 0, -0.2, 0.4], looseness)
    bias[2 * COMPONENTS : -1] = np.add.outer([-5, -4, -2.8, -1.7], looseness)
    return new_weights(INPUTS, hidden, bias.ravel())


def mixture_examples(detections: Detections, examples: Examples) -> Examples:
    """Return `examples` with the targets of `mixture_loss`, (N, 3, 4) in pixels.

    They are each edge's outward error, the box's size across it, and its margin.
    """
    errors = (examples.target - detections.box) * OUTWARD
    target = np.stack([errors, detections.edge_size, detections.margin], 1)
    return _by_size(detections, examples).replace(target=target.astype(np.float32))


def _by_size(detections: Detections, examples: Examples) -> Examples:
    """Let large boxes count a little more, since their errors make up most of the energy score."""
    return examples.replace(weight=examples.weight * detections.edge_size.mean(1) ** 0.4)


def mixture_loss(outputs: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N,) negative log likelihoods, and their gradients in the outputs (O, 4, N)."""
    errors, size, margin = np.ascontiguousarray(target.transpose(1, 2, 0))
    mixture = _components(outputs, size, margin)
    log_density, regime_share, component_share = mixture.posterior(errors)
    z, share = (errors - mixture.shift) / mixture.sigma, component_share * regime_share[:, None]

    at_logits = mixture.weight * regime_share[:, None] - share
    at_shift = -_SHIFT_UNIT * size * share * z / mixture.sigma
    at_shift[0] = 0
    at_log_sigma = share * (1 - z * z)
    log_sigma = outputs[2 * COMPONENTS * REGIMES : -REGIMES].reshape(share.shape)
    at_log_sigma *= np.where(at_log_sigma > 0, log_sigma > _LOG_SIGMA[0], log_sigma < _LOG_SIGMA[1])
    at_regimes = ((mixture.regime_weight - regime_share) / 4)[None, :, None].repeat(4, 2)
    gradients = np.concatenate([at_logits, at_shift, at_log_sigma, at_regimes])
    return -log_density, gradients.reshape(outputs.shape)


def _components(outputs: np.ndarray, size: np.ndarray, margin: np.ndarray) -> Components:
    """Read outputs (O, 4, N) as a mixture over outward errors, given (4, N) sizes and margins."""
    outputs = outputs.reshape(3 * COMPONENTS + 1, REGIMES, *outputs.shape[1:])
    logits, shift, log_sigma = outputs[:-1].reshape(3, COMPONENTS, *outputs.shape[1:])
    shift, sigma = shift * (_SHIFT_UNIT * size), np.exp(log_sigma.clip(*_LOG_SIGMA))
    shift[0] = margin.clip(-size, size)
    sigma[0] *= _BORDER_UNIT
    sigma[1:] *= size
    return Components(_softmax(outputs[-1].mean(1)), _softmax(logits), shift, sigma)


def _softmax(logits: np.ndarray) -> np.ndarray:
    """Over the first axis. No weight falls to 0, so that no tail is ever ruled out."""
    terms = np.exp((logits - logits.max(0)).clip(min=-15))
    return terms / terms.sum(0)


def _mixture(
    detections: Detections, outputs: np.ndarray, edge_levels: np.ndarray | None = None
) -> EdgeMixture:
    """Return the mixture over corners that the outputs (O, 4, N) stand for."""
    size, margin = detections.size_and_margin()
    mixture = _components(outputs, size, margin)
    mixture.shift[:, :, :2] *= -1  # outward is left and up for the first two edges
    return EdgeMixture.from_components(detections.box, mixture, edge_levels)


def _base_covariance(detections: Detections) -> np.ndarray:
    """Return the (N, 4, 4) covariances that the Gaussian rescales; none of them is singular."""
    plain = (_PLAIN_SIGMA * detections.edge_size[..., None]) ** 2 * np.eye(4)
    if detections.covariance is None:
        return plain
    return detections.covariance * (1 + 1e-3 * np.eye(4)) + 1e-5 * plain


def _gaussian(detections: Detections, outputs: np.ndarray) -> Gaussian:
    scale = np.exp(outputs[0].T.clip(-12, 12), dtype=float)
    return Gaussian(detections.box, scale_covariance(_base_covariance(detections), scale))


def _gaussian_examples(detections: Detections, examples: Examples) -> Examples:
    """Return `examples` with the targets of `_gaussian_loss`, (N, 17).

    With r the error and S the base covariance, they are the entries of diag(r) S^-1 diag(r), and
    then log det(2 pi S) / 2.
    """
    base, error = _base_covariance(detections), examples.target - detections.box
    form = scale_covariance(np.linalg.inv(base), error).reshape(-1, 16)
    normaliser = np.linalg.slogdet(2 * np.pi * base)[1] / 2
    target = np.column_stack([form, normaliser]).astype(np.float32)
    return _by_size(detections, examples).replace(target=target)


def _gaussian_loss(outputs: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    log_scale, form = outputs[0].clip(-12, 12), target[:, :16].reshape(-1, 4, 4)
    inverse = np.exp(-log_scale)
    by_edge = inverse * np.einsum("nij,jn->in", form, inverse)
    return (by_edge / 2 + log_scale).sum(0) + target[:, 16], (1 - by_edge)[None]


def _level_inputs(inputs: np.ndarray) -> np.ndarray:
    """Return the (5, N) inputs of the regions' levels: score, size and threshold."""
    rows = [CONSTANT, SCORE, SCORE_LOGIT, SIZE_ACROSS, WEAKEST_SCORE]
    return inputs[rows].mean(1, dtype=float).clip(-3, 3)


def _quantile_regression(
    inputs: np.ndarray, values: np.ndarray, weight: np.ndarray, level: float
) -> list[float]:
    """Return weights of `inputs` (5, N) that give the quantile of `values` (N,) at `level`.

    The slopes are shrunk toward 0, so that few images give one level for all detections.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    softness, weight = 0.1, weight / weight.max()
    penalty = np.r_[0, [_LEVEL_RIDGE] * (len(inputs) - 1)]

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        gap = (x @ inputs - values) / softness
        pinball = softness * (np.logaddexp(0, gap) - level * gap)
        gradient = inputs @ (weight * (expit(gap) - level)) + penalty * x
        return (weight @ pinball + penalty @ x**2 / 2) / weight.sum(), gradient / weight.sum()

    start = np.r_[np.quantile(values, level), np.zeros(len(inputs) - 1)]
    x = minimize(objective, start, jac=True, method="L-BFGS-B").x
    x[0] += _quantile(values - x @ inputs, level, weight)  # exactly, without the smoothing
    return x.round(5).tolist()


def _inflation(
    distribution: BoxDistribution, true_boxes: np.ndarray, thresholded: np.ndarray
) -> float:
    """Return the least factor from 1 on the second moments at which a tracker's gate works.

    It must work both on whole images and on the `thresholded` ones.
    """
    distance = Gaussian(distribution.box, distribution.second_moments()).mahalanobis(true_boxes)
    groups = (group for group in (thresholded, ~thresholded) if group.any())
    radius = max(np.quantile(distance[group], _GATE_HOLDS, method="lower") for group in groups)
    # Among few boxes, two outliers can set that radius. By Markov's inequality, no distribution
    # with these second moments needs a larger one than this.
    radius = min(radius, math.sqrt(4 / (1 - _GATE_HOLDS)))
    return max(float(radius) / GAUSSIAN_RADII[-1], 1.0) ** 2


def _quantile(
    values: np.ndarray, level: float | tuple[float, ...], weight: np.ndarray | None = None
) -> np.ndarray:
    """Return the (n + 1) p-th smallest of n observations, which covers a share p of new ones."""
    order = np.argsort(values)
    weight = np.ones(len(values)) if weight is None else weight[order]
    total = weight.sum() + _ROWS_PER_OBSERVATION * weight.mean()
    return np.interp(level, weight.cumsum() / total, values[order])
