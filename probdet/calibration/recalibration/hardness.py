"""How likely each detection is to be wrong, from what its score does not already say.

This is the realistic predictor of Wang and Vasconcelos (2018), fitted after training. A network
reads the same inputs as the box model, and the predicted spread, and corrects the score's logit.
"""

from typing import Literal, Self

import msgspec
import numpy as np

from probdet.calibration.recalibration.inputs import GIVEN_SIGMA, INPUTS, Detections
from probdet.calibration.recalibration.network import (
    Examples,
    Network,
    Stage,
    fit_in_stages,
    prior,
)
from probdet.calibration.recalibration.score_map import logit, sigmoid
from probdet.distributions.gaussian import edge_sigma

HARDNESS_INPUTS = INPUTS + 2

_STAGES = (
    Stage("a few weights", "basic", 2e-2, 1, 60, 120),
    Stage("linear", "linear", 1e-2, 2, 60, 200),
    Stage("network", "all", 3e-3, 4, 40, 400),
)

Order = Literal["score", "trained", "fitted"]


class Hardness(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The best of three ways to tell wrong detections.

    Attributes:
        winner: the one with the least area under its risk-coverage curve on held-out images: the
            calibrated "score", the detector's own "trained" column, or the "fitted" network.
        areas: those areas.
    """

    winner: Order
    areas: dict[str, float]
    network: Network

    @classmethod
    def fit(
        cls,
        examples: Examples,
        count: np.ndarray,
        trained: np.ndarray | None,
        classes: int,
    ) -> Self:
        """Fit the network, and compare the three.

        Args:
            examples: R detections, from `hardness_examples`.
            count: (R,) how many detections each stands for.
            trained: (R,) the detector's own hardness, if it has one.
            classes: how many the detector has.
        """
        fit = fit_in_stages(prior()["hardness"].weights, examples, hardness_loss, classes, _STAGES)
        score_logit, correct = examples.target.T
        priorities: dict[Order, np.ndarray] = {
            "score": score_logit,
            "fitted": score_logit + fit.held_out[0].mean(0),
        }
        if trained is not None:
            priorities["trained"] = -trained
        areas = {name: _risk_area(p, correct, count) for name, p in priorities.items()}
        winner = min(areas, key=areas.__getitem__)  # the score, if they tie
        return cls(winner, {str(name): area for name, area in areas.items()}, fit.network)

    def __call__(
        self,
        detections: Detections,
        inputs: np.ndarray,
        covariance: np.ndarray,
        score_logit: np.ndarray,
        trained: np.ndarray | None,
    ) -> np.ndarray:
        """Return the (N,) chances of being wrong. The arguments are as for `hardness_examples`."""
        if self.winner == "trained" and trained is not None:
            return trained
        if self.winner == "fitted":
            inputs = _inputs(detections, inputs, covariance, score_logit, trained)
            score_logit = score_logit + self.network(inputs, detections.label)[0].mean(0)
        return sigmoid(-score_logit)


def hardness_examples(
    detections: Detections,
    examples: Examples,
    covariance: np.ndarray,
    score_logit: np.ndarray,
    trained: np.ndarray | None,
) -> Examples:
    """Return examples for `hardness_loss`.

    Args:
        detections, examples: the same R detections. The targets say whether each is correct.
        covariance: (R, 4, 4), calibrated.
        score_logit: (R,) of the calibrated scores.
        trained: (R,) the detector's own hardness, if it has one.
    """
    inputs = examples.inputs.transpose(1, 2, 0)
    inputs = _inputs(detections, inputs, covariance, score_logit, trained).transpose(2, 0, 1)
    target = np.column_stack([score_logit, examples.target])
    return examples.replace(inputs=np.ascontiguousarray(inputs), target=target)


def hardness_loss(outputs: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N,) cross entropies and their gradients, for score logits and labels (N, 2)."""
    score_logit, correct = target.T
    z = score_logit + outputs[0].mean(0)
    gradient = np.broadcast_to((sigmoid(z) - correct) / 4, outputs.shape).astype(np.float32)
    return np.logaddexp(0, z) - correct * z, gradient


def _inputs(
    detections: Detections,
    inputs: np.ndarray,
    covariance: np.ndarray,
    score_logit: np.ndarray,
    trained: np.ndarray | None,
) -> np.ndarray:
    """Return the box model's inputs (F, 4, N) with two more among the basic ones."""
    added = np.zeros((2, *inputs.shape[1:]), np.float32, like=inputs)
    added[0] = np.log(edge_sigma(covariance) / detections.edge_size).T + 2
    if trained is not None:  # how far it departs from the score
        added[1] = (logit(trained.astype(float)) + score_logit).clip(-6, 6) / 2
    return np.concatenate([inputs[:GIVEN_SIGMA], added, inputs[GIVEN_SIGMA:]])


def _risk_area(priority: np.ndarray, correct: np.ndarray, count: np.ndarray) -> float:
    """Return the share that is wrong so far, averaged as detections are accepted by `priority`."""
    order = np.argsort(-priority, kind="stable")
    count, wrong = count[order], 1 - correct[order]
    return float(np.average((count * wrong).cumsum() / count.cumsum(), weights=count))
