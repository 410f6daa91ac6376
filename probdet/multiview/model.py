"""One small network from (view, view, relative pose) to a class distribution. It runs on NumPy.

Shapes: C feature channels, D reduced channels, K classes.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from probdet.data.stored import Stored
from probdet.gaussian.arrays import Array, namespace
from probdet.multiview.poses import adjacent, move_features, relative_pose
from probdet.retrieval.embedding import normalised


def pair_logits(weights: Mapping[str, Array], a: Array, b: Array, move: Array) -> Array:
    """For NumPy and torch: a linear classifier on the mean view, corrected by the whole pair."""
    inputs = namespace(a).concatenate([(a + b) / 2, abs(a - b), move], -1)
    hidden = (inputs @ weights["hidden"] + weights["hidden_bias"]).clip(min=0)
    return (a + b) / 2 @ weights["linear"] + hidden @ weights["output"] + weights["bias"]


def log_probs(
    weights: Mapping[str, np.ndarray],
    a: np.ndarray,
    b: np.ndarray,
    start: np.ndarray,
    end: np.ndarray,
) -> np.ndarray:
    """(..., K), the same for either order of the two views."""
    logits = sum(
        pair_logits(weights, a, b, move_features(*poses)) for poses in ((start, end), (end, start))
    )
    logits = logits / (2 * weights["temperature"])
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def quality_inputs(alone: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """What predicts a move's quality: the move, times what the view alone (..., K) suggests."""
    probs, move = np.exp(alone), move_features(start, end)
    doubt = np.concatenate(
        [probs, alone.max(-1, keepdims=True), -(probs * alone).sum(-1, keepdims=True)], -1
    )
    move = np.concatenate([np.ones_like(move[..., :1]), move], -1)
    product = doubt[..., :, None] * move[..., None, :]
    return product.reshape(*product.shape[:-2], doubt.shape[-1] * move.shape[-1])


class PairModel(Stored, frozen=True, kw_only=True, dict=True, tag="probdet multiview model"):
    """`model` names the feature network.

    Attributes:
        parameters: the reduction of features, the network, lambda and the quality regressor.
        poses: (V, 2) those that occurred in training, over which paths are planned by default.
    """

    classes: list[str]
    parameters: dict[str, list]
    poses: list[tuple[float, float]]

    @cached_property
    def weights(self) -> dict[str, np.ndarray]:
        return {name: np.array(values) for name, values in self.parameters.items()}

    @cached_property
    def adjacent(self) -> np.ndarray:
        return adjacent(np.reshape(self.poses, (-1, 2)))

    def reduce(self, features: np.ndarray) -> np.ndarray:
        """(..., C) -> (..., D), which the other methods take."""
        return (normalised(features) - self.weights["centre"]) @ self.weights["basis"]

    def probs(self, a: np.ndarray, b: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """(..., K). A view alone is a pair with itself."""
        return np.exp(log_probs(self.weights, a, b, start, end))

    def usual_quality(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """lambda: the mean quality of pairs with this relative pose."""
        return self.weights["lambda"][relative_pose(start, end)]

    def predicted_quality(self, view: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """h: the quality that pairing `view` with the one at `end` is expected to have."""
        alone = log_probs(self.weights, view, view, start, start)
        return quality_inputs(alone, start, end) @ self.weights["quality"]
