"""Proper scores for each matched detection, and their averages. Lower is better throughout."""

from collections.abc import Callable

import numpy as np

from probdet import distributions
from probdet.distributions import gaussian
from probdet.evaluation.matching.partitions import FALSE_POSITIVE, PARTITIONS, TAUS, Matches
from probdet.structures import AlignedDetections

Scores = dict[str, np.ndarray]  # (R,) each; NaN where a score is not defined
ClassScores = Callable[[np.ndarray, np.ndarray, bool], Scores]

CLASS_SCORES = ("cls_nll", "cls_brier")
TARGET_SCORES = ("reg_nll", "reg_energy", "reg_mse")  # these need an object
SPREAD_SCORES = ("reg_entropy", "sigma")

_BLOCK = 2048  # rows whose quadrature nodes stay in the processor's cache


def true_labels(found: AlignedDetections, matches: Matches) -> np.ndarray:
    """The class of each row's object, or K for background."""
    return np.append(found.gt.label, len(found.gt.classes))[matches.object]


def residuals(found: AlignedDetections, matches: Matches) -> np.ndarray:
    """(R, 4) the object's corners minus the mean, in pixels; NaN without an object."""
    true = np.vstack([found.gt.box, np.full(4, np.nan)])[matches.object]
    return true - found.mean[matches.detection]


def score_matches(
    found: AlignedDetections, matches: Matches, class_scores: ClassScores, jitter: float
) -> Scores:
    """Score each row of `matches`. `class_scores` and `jitter` are those of a `Protocol`."""
    names = (*CLASS_SCORES, *TARGET_SCORES, *SPREAD_SCORES, "mahalanobis")
    scores = {name: np.full(len(matches), np.nan) for name in names}
    label, residual = true_labels(found, matches), residuals(found, matches)
    scores["reg_mse"] = (residual**2).mean(1)
    for start in range(0, len(matches), _BLOCK):
        block = slice(start, start + _BLOCK)
        rows, values = matches.detection[block], Scores()
        if found.probs is not None:
            values |= class_scores(found.probs[rows], label[block], found.softmax)
        if found.covariance is not None:
            values |= _box_scores(residual[block], found.covariance[rows] + jitter * np.eye(4))
        for name, value in values.items():
            scores[name][block] = value
    return scores


def proper_class_scores(probs: np.ndarray, label: np.ndarray, softmax: bool) -> Scores:
    """Return the NLL in nats and the Brier score of each class vector.

    Args:
        probs: (N, K + 1) softmax values, or (N, K) sigmoids, each a yes-or-no question.
        label: (N,) the true class, or K for background.
    """
    is_label = label[:, None] == np.arange(probs.shape[1])
    error = np.subtract(probs, is_label, dtype=float)
    of_outcome = probs[is_label][:, None] if softmax else np.where(is_label, probs, 1 - error)
    return {
        "cls_nll": -np.log(of_outcome.clip(min=1e-12), dtype=float).sum(1),
        "cls_brier": np.einsum("nk,nk->n", error, error),
    }


def class_entropy(probs: np.ndarray, softmax: bool) -> np.ndarray:
    """(N,) nats: of the softmax, or of the largest sigmoid as a yes-or-no question."""
    if not softmax:
        probs = np.stack([probs.max(1), 1 - probs.max(1)], 1)
    return -(probs * np.log(probs.clip(min=1e-12))).sum(1, dtype=float)


def _box_scores(residual: np.ndarray, covariance: np.ndarray) -> Scores:
    factor, on_object = gaussian.cholesky(covariance), ~np.isnan(residual[:, 0])
    energy = np.full(len(residual), np.nan)
    energy[on_object] = distributions.energy_score(
        residual[on_object], covariance[on_object], np.zeros(4)
    )
    return {
        "reg_energy": energy,
        "reg_nll": gaussian.negative_log_likelihood(residual, factor),
        "mahalanobis": np.sqrt(gaussian.mahalanobis_squared(residual, factor)),
        "reg_entropy": gaussian.entropy(factor),
        "sigma": np.sqrt(covariance.diagonal(0, 1, 2).clip(min=0)).mean(1),
    }


def partition_scores(partition: int) -> tuple[str, ...]:
    return (*CLASS_SCORES, *(() if partition == FALSE_POSITIVE else TARGET_SCORES), *SPREAD_SCORES)


class CellMeans:
    """Mean scores in each cell of (partition, tau, class): the object's, else the predicted one."""

    def __init__(self, found: AlignedDetections, matches: Matches, scores: Scores) -> None:
        classes = len(found.gt.classes)
        label = np.where(
            matches.object < 0, found.label[matches.detection], true_labels(found, matches)
        )
        cells = [column.astype(int) * classes + label for column in matches.partition.T]

        def totals(weights: np.ndarray | None) -> np.ndarray:
            size = len(PARTITIONS) * classes
            flat = np.stack([np.bincount(cell, weights, size)[:size] for cell in cells])
            return flat.reshape(len(TAUS), len(PARTITIONS), classes).swapaxes(0, 1)

        self.count = totals(None)
        self._means = {
            name: totals(scores[name]) / self.count.clip(min=1) for name in partition_scores(0)
        }

    def by_class(self, partition: int, name: str) -> np.ndarray:
        """(K,) over the values of tau at which the class has members."""
        return _ratio(self._means[name][partition].sum(0), (self.count[partition] > 0).sum(0))

    def by_tau(self, partition: int, name: str) -> np.ndarray:
        return _ratio(self._means[name][partition].sum(1), (self.count[partition] > 0).sum(1))

    def overall(self, partition: int, name: str) -> float:
        return mean(self.by_class(partition, name)[self.count[partition].any(0)])


def _ratio(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return total / np.where(count, count, np.nan)


def matched_scores(scores: Scores, radii: tuple[float, ...]) -> Scores:
    """The per-row values whose plain means make up the report's `matched` section."""
    distance = scores["mahalanobis"]
    inside = {
        f"coverage_{round(100 * level)}": np.where(np.isnan(distance), np.nan, distance <= radius)
        for level, radius in zip(distributions.REGION_LEVELS, radii, strict=True)
    }
    return {name: scores[name] for name in ("reg_energy", "reg_nll", *SPREAD_SCORES)} | inside


def mean(values: np.ndarray | list[float]) -> float:
    """NaN, quietly, if there are no values."""
    return float(np.mean(values)) if len(values) else np.nan
