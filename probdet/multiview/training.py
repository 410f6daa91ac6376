"""Fitting the pair model. Qualities come from objects that the network was not fitted on."""

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from torch.nn.functional import cross_entropy

from probdet.data import Predictions
from probdet.data.objects import Views, class_labels, features_of, object_index, poses_of
from probdet.descent import Descent
from probdet.multiview import poses
from probdet.multiview.model import PairModel, log_probs, pair_logits, quality_inputs
from probdet.retrieval.embedding import normalised

_REDUCED, _HIDDEN = 64, 64
_STEPS, _BATCH, _RATE, _DECAY, _DROPOUT = 300, 256, 5e-3, 0.1, 0.3
_UNKNOWN_POSES = 0.1  # the share of pairs that are trained on without their poses
_FOLDS = 4
_SCORED_PAIRS = 20_000
_RIDGE = 30.0
_MAX_POSES = 2000


def fit_pair_model(views: Predictions, seed: int = 0) -> PairModel:
    """From labelled views with `feature`, `object_id` and, where known, `pose` columns."""
    (names, label), index, pose = class_labels(views), object_index(views), poses_of(views)
    features, rng = normalised(features_of(views)), np.random.default_rng(seed)
    centre = features.mean(0)
    variances, axes = np.linalg.eigh(np.cov(features.T))
    basis = axes[:, -_REDUCED:] / np.sqrt(variances[-_REDUCED:].mean() + 1e-9)
    reduced = (features - centre) @ basis

    def network(rows: np.ndarray) -> dict[str, np.ndarray]:
        return _fit_network(reduced[rows], pose[rows], label[rows], index[rows], len(names), rng)

    # Each class's objects go round the folds. One that has a single object always stays in.
    first = np.unique(index, return_index=True)[1]
    fold = np.argsort(np.lexsort((rng.random(len(first)), label[first]))) % _FOLDS
    fold = np.where(np.bincount(label[first])[label[first]] > 1, fold, -1)[index]
    a = rng.integers(len(index), size=_SCORED_PAIRS)
    b = Views(index).draw(index[a], rng)
    a, b = a[fold[a] >= 0], b[fold[a] >= 0]
    paired, alone = np.zeros((2, len(a), len(names)))
    for number in np.unique(fold[a]):
        weights, own = network(fold != number), fold[a] == number
        for result, other in ((paired, b[own]), (alone, a[own])):
            result[own] = log_probs(
                weights, reduced[a[own]], reduced[other], pose[a[own]], pose[other]
            )

    parameters = network(np.ones(len(views), bool)) | {"centre": centre, "basis": basis}
    parameters |= _qualities(paired, alone, label[a], pose[a], pose[b])
    known = np.unique(pose[np.isfinite(pose).all(1)].round(), axis=0)
    return PairModel(
        model=views.metadata.applied.get("features", ""),
        classes=names,
        parameters={name: values.tolist() for name, values in parameters.items()},
        poses=list(map(tuple, known[:: len(known) // _MAX_POSES + 1].tolist())),
    )


def _fit_network(
    views: np.ndarray,
    pose: np.ndarray,
    label: np.ndarray,
    index: np.ndarray,
    classes: int,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    inputs = 2 * views.shape[1] + poses.MOVE_CHANNELS
    shapes = {
        "linear": (views.shape[1], classes),
        "output": (_HIDDEN, classes),
        "bias": classes,
        "hidden_bias": _HIDDEN,
    }
    start = {name: np.zeros(shape) for name, shape in shapes.items()}
    start["hidden"] = rng.normal(0, inputs**-0.5, (inputs, _HIDDEN))
    weights = {name: torch.tensor(values, requires_grad=True) for name, values in start.items()}
    descent, rows = Descent(weights.values(), _STEPS, _RATE, _DECAY), Views(index)
    for _ in range(_STEPS):
        a = rng.integers(len(index), size=_BATCH)
        b = rows.draw(index[a], rng)
        b[: _BATCH // 5] = a[: _BATCH // 5]  # a single view is a pair with itself
        move = poses.move_features(pose[a], pose[b]) * (rng.random((_BATCH, 1)) > _UNKNOWN_POSES)
        kept = (rng.random((_BATCH, views.shape[1])) > _DROPOUT) / (1 - _DROPOUT)
        pair = map(torch.from_numpy, (views[a] * kept, views[b] * kept, move))
        descent.step(cross_entropy(pair_logits(weights, *pair), torch.from_numpy(label[a])))
    return {name: w.detach().numpy() for name, w in weights.items()} | {"temperature": np.ones(1)}


def _qualities(
    paired: np.ndarray, alone: np.ndarray, label: np.ndarray, start: np.ndarray, end: np.ndarray
) -> dict[str, np.ndarray]:
    """The temperature, lambda and the regressor h, from held-out log probabilities (P, K)."""

    def tempered(logits: np.ndarray, temperature: float) -> np.ndarray:
        return log_softmax(logits / temperature, 1)

    def quality(temperature: float) -> np.ndarray:
        return tempered(paired, temperature)[np.arange(len(label)), label]

    def cost(temperature: float) -> float:
        prior = 0.01 * np.log(temperature) ** 2  # holds it at 1 if no mistake says otherwise
        return prior - quality(temperature).sum() / max(len(label), 1)

    temperature = minimize_scalar(cost, bounds=(0.25, 8)).x
    q, bins = quality(temperature), poses.relative_pose(start, end)
    overall = q.sum() / max(len(q), 1)
    total, count = (np.bincount(bins, w, poses.RELATIVE_POSES + 1) for w in (q, None))
    x = quality_inputs(tempered(alone, temperature), start, end)
    return {
        "temperature": np.array([temperature]),
        "lambda": (total + _RIDGE * overall) / (count + _RIDGE),
        "quality": np.linalg.solve(x.T @ x + _RIDGE * np.eye(x.shape[1]), x.T @ q),
    }
