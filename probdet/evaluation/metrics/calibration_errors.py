"""Calibration errors of class vectors and of boxes, at each of the ten IoU thresholds."""

import numpy as np

from probdet.evaluation.matching.partitions import (
    DUPLICATE,
    FALSE_POSITIVE,
    LOCALIZATION_ERROR,
    TAUS,
    Matches,
)
from probdet.evaluation.metrics.scores import mean, true_labels
from probdet.structures import AlignedDetections
from probdet.structures.columns import rows_by_group

BINS = 15
LEVELS = np.arange(1, BINS) / BINS
_VALUES_PER_BLOCK = 1 << 19


def marginal_calibration_errors(found: AlignedDetections, matches: Matches) -> np.ndarray:
    """(10,) the debiased L2 error on equal-mass bins (Kumar, Liang and Ma 2019).

    Under a softmax it is the root mean square over the columns; sigmoid columns are pooled.
    """
    if found.probs is None or not len(matches):
        return np.full(len(TAUS), np.nan)
    # A row is either on its object or background, at every tau at which it takes part.
    on_object = (matches.partition <= DUPLICATE).any(1)
    label = np.where(on_object, true_labels(found, matches), len(found.gt.classes))
    members = np.ascontiguousarray(matches.partition.T <= FALSE_POSITIVE)
    errors = _per_column if found.softmax else _pooled
    return np.sqrt(errors(found.probs, matches.detection, label, members))


def _per_column(
    probs: np.ndarray, rows: np.ndarray, label: np.ndarray, members: np.ndarray
) -> np.ndarray:
    width = probs.shape[1]
    positives, step = rows_by_group(label, width), max(16, _VALUES_PER_BLOCK // len(rows))
    total = np.zeros(len(members))
    for start in range(0, width, step):
        columns = np.ascontiguousarray(probs[rows, start : start + step].T)
        for tau, member in enumerate(members):
            ordered = columns.compress(member, 1)
            ordered.sort()
            for column, values, own in zip(columns, ordered, positives[start:], strict=False):
                total[tau] += _squared_error(values, column[own[member[own]]])
    return total / width


def _pooled(
    probs: np.ndarray, rows: np.ndarray, label: np.ndarray, members: np.ndarray
) -> np.ndarray:
    errors = []
    for member in members:
        values, positive = probs[rows[member]].ravel(), member & (label < probs.shape[1])
        values.sort()
        errors.append(_squared_error(values, probs[rows[positive], label[positive]]))
    return np.array(errors)


def _squared_error(ordered: np.ndarray, positives: np.ndarray) -> float:
    """From all probabilities, sorted, and those among them whose event happened."""
    if not len(ordered):
        return np.nan
    count, predicted, observed = equal_mass_bins(ordered, positives)
    variance = observed * (1 - observed) / (count - 1).clip(min=1)
    return max(((predicted - observed) ** 2 - variance) @ (count * (count > 1)) / len(ordered), 0)


def equal_mass_bins(ordered: np.ndarray, positives: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each bin's count, mean probability and share of events. Equal values share a bin."""
    number = np.arange(1, min(BINS, len(ordered)) + 1)
    size, larger = divmod(len(ordered), len(number))
    tops = np.unique(ordered[number * size + np.minimum(number, larger) - 1])
    edges = np.concatenate([[0], ordered.searchsorted(tops, "right")])
    count = edges[1:] - edges[:-1]
    hits = np.bincount(tops.searchsorted(positives), minlength=len(tops))
    return count, np.add.reduceat(ordered, edges[:-1]) / count, hits / count


def regression_calibration_errors(
    found: AlignedDetections, matches: Matches
) -> tuple[np.ndarray, np.ndarray]:
    """(10,) each: the mean and the largest squared gap between a quantile's level and its share.

    Per class and corner coordinate, then averaged (Kuleshov, Fenner and Ermon 2018).
    """
    errors = np.full((2, len(TAUS)), np.nan)
    matches = matches[(matches.partition <= LOCALIZATION_ERROR).any(1)]
    distribution = found.distribution
    if distribution is None or not len(matches):
        return errors[0], errors[1]
    cdf = distribution[matches.detection].edge_cdf(found.gt.box[matches.object])
    if np.isnan(cdf).any():  # an edge has no spread at all
        return errors[0], errors[1]

    cell = (true_labels(found, matches)[:, None] * 4 + np.arange(4)) * BINS
    cell += LEVELS.searchsorted(cdf, "right")
    cells = len(found.gt.classes) * 4 * BINS
    for tau, partition in enumerate(matches.partition.T):
        counts = np.bincount(cell[partition <= LOCALIZATION_ERROR].ravel(), minlength=cells)
        below = counts.reshape(-1, BINS).cumsum(1)
        below = below[below[:, -1] > 0]
        gap = (below[:, :-1] / below[:, -1:] - LEVELS) ** 2
        errors[:, tau] = mean(gap.mean(1)), mean(gap.max(1))
    return errors[0], errors[1]
