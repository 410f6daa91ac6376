"""Calibration errors of class vectors and of boxes, at each of the ten IoU thresholds."""

from itertools import compress

import numpy as np

from probdet.distributions.arrays import row_blocks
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
from probdet.threads import map_on_cores

BINS = 15
LEVELS = np.arange(1, BINS) / BINS
_VALUES_PER_BLOCK, _ROWS_PER_BLOCK = 1 << 19, 2048
_TAU_BITS = 1 << np.arange(len(TAUS), dtype=np.int16)


def marginal_calibration_errors(detections: AlignedDetections, matches: Matches) -> np.ndarray:
    """Return the class vectors' debiased L2 error on equal-mass bins (Kumar, Liang and Ma 2019).

    Under a softmax it is the root mean square over the columns; sigmoid columns are pooled.

    Returns:
        (10,), one for each IoU threshold, or NaN without class vectors. Lower is better.
    """
    if detections.probs is None or not len(matches):
        return np.full(len(TAUS), np.nan)
    # A row is either on its object or background, at every tau at which it takes part.
    on_object = (matches.partition <= DUPLICATE).any(1)
    label = np.where(on_object, true_labels(detections, matches), len(detections.gt.classes))
    members = np.ascontiguousarray(matches.partition.T <= FALSE_POSITIVE)
    errors = _per_column if detections.softmax else _pooled
    return np.sqrt(errors(detections.probs, matches.detection, label, members))


def _per_column(
    probs: np.ndarray, rows: np.ndarray, label: np.ndarray, members: np.ndarray
) -> np.ndarray:
    """Return the (10,) mean squared errors of the columns, given each tau's `members` (10, R)."""
    width, taus_of_row = probs.shape[1], _as_bits(members)
    positives, step = rows_by_group(label, width), max(8, _VALUES_PER_BLOCK // len(rows))

    def block_errors(start: int) -> np.ndarray:
        columns, total = _transposed(probs[:, start : start + step], rows), np.zeros(len(members))
        for column, of_class in zip(columns, positives[start:], strict=False):
            # A probability's bits sort as it does, so one sort can carry its row's taus along.
            packed = column.view(np.int32).astype(np.int64) << 16 | taus_of_row
            packed.sort()
            values, taus = (packed >> 16).astype(np.int32).view(np.float32), packed.astype(np.int16)
            for tau, member in enumerate(members):
                ordered = values.compress(taus & _TAU_BITS[tau] != 0)
                total[tau] += _squared_error([ordered], column[of_class[member[of_class]]])
        return total

    return sum(map_on_cores(block_errors, range(0, width, step)), np.zeros(len(members))) / width


def _transposed(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `values[rows].T`, a few rows at a time so that they stay in the processor's cache."""
    columns = np.empty((values.shape[1], len(rows)), np.float32)
    for block in row_blocks(len(rows), _ROWS_PER_BLOCK):
        columns[:, block] = values[rows[block]].T
    return columns


def _pooled(
    probs: np.ndarray, rows: np.ndarray, label: np.ndarray, members: np.ndarray
) -> np.ndarray:
    """Return the (10,) squared errors of all columns as one, given each tau's `members` (10, R)."""
    # Rows that take part at the same taus are sorted once, as a run, and the runs are never merged.
    _, first, run_of_row = np.unique(_as_bits(members), return_index=True, return_inverse=True)

    def sorted_run(its_rows: np.ndarray) -> np.ndarray:
        values = probs[rows[its_rows]].astype(np.float32, copy=False).ravel()
        values.sort()
        return values

    runs, errors = map_on_cores(sorted_run, rows_by_group(run_of_row, len(first))), []
    for member in members:
        positive = member & (label < probs.shape[1])
        positives = probs[rows[positive], label[positive]].astype(np.float32)
        errors.append(_squared_error(list(compress(runs, member[first])), positives))
    return np.array(errors)


def _as_bits(members: np.ndarray) -> np.ndarray:
    """Return (R,) numbers whose bits say at which taus each row is a member."""
    return _TAU_BITS @ members


def _squared_error(runs: list[np.ndarray], positives: np.ndarray) -> float:
    """Return the debiased squared error. The arguments are those of `equal_mass_bins`."""
    if not (total := sum(map(len, runs))):
        return np.nan
    count, predicted, observed = equal_mass_bins(runs, positives)
    variance = observed * (1 - observed) / (count - 1).clip(min=1)
    return max(((predicted - observed) ** 2 - variance) @ (count * (count > 1)) / total, 0)


def equal_mass_bins(runs: list[np.ndarray], positives: np.ndarray) -> tuple[np.ndarray, ...]:
    """Divide probabilities into up to 15 equally full bins. Equal values share a bin.

    Args:
        runs: all the probabilities, in one sorted array or in several of single precision.
        positives: those among them whose event happened.

    Returns:
        Each bin's count, its mean probability, and the share of its events that happened.
    """
    total = sum(map(len, runs))
    number = np.arange(1, min(BINS, total) + 1)
    size, larger = divmod(total, len(number))
    tops = _smallest(runs, number * size + np.minimum(number, larger) - 1)
    tops = tops[np.append(tops[1:] != tops[:-1], True)]
    count, sums = np.zeros((2, len(tops)))
    for run in runs:
        edges = np.concatenate([[0], run.searchsorted(tops, "right")])
        in_run = edges[1:] - edges[:-1]
        count += in_run
        sums[in_run > 0] += np.add.reduceat(run, edges[:-1][in_run > 0])
    hits = np.bincount(tops.searchsorted(positives), minlength=len(tops))
    return count, sums / count, hits / count


def _smallest(runs: list[np.ndarray], places: np.ndarray) -> np.ndarray:
    """Return the values at these places if the runs were merged, finding one bit after another."""
    if len(runs) == 1:
        return runs[0][places]
    bits = np.zeros(len(places), np.int32)
    for bit in reversed(range(30)):  # which are all that a number below 2 has
        trial = bits | 1 << bit
        below = sum(run.searchsorted(trial.view(np.float32)) for run in runs)
        bits = np.where(below <= places, trial, bits)
    return bits.view(np.float32)


def regression_calibration_errors(
    detections: AlignedDetections, matches: Matches
) -> tuple[np.ndarray, np.ndarray]:
    """Return the squared gaps between quantiles' levels and the shares of true edges below them.

    They are taken for each class and edge, and then averaged (Kuleshov, Fenner and Ermon 2018).

    Returns:
        The mean and the largest gap over the levels, each (10,) for the IoU thresholds, or NaN
        without box distributions. Lower is better.
    """
    errors = np.full((2, len(TAUS)), np.nan)
    matches = matches[(matches.partition <= LOCALIZATION_ERROR).any(1)]
    distribution = detections.distribution
    if distribution is None or not len(matches):
        return errors[0], errors[1]

    def block_cdf(rows: slice) -> np.ndarray:
        true_boxes = detections.gt.box[matches.object[rows]]
        return distribution[matches.detection[rows]].edge_cdf(true_boxes)

    cdf = np.concatenate(map_on_cores(block_cdf, row_blocks(len(matches), _ROWS_PER_BLOCK)))
    if np.isnan(cdf).any():  # an edge has no spread at all
        return errors[0], errors[1]

    cell = (true_labels(detections, matches)[:, None] * 4 + np.arange(4)) * BINS
    cell += LEVELS.searchsorted(cdf, "right")
    cells = len(detections.gt.classes) * 4 * BINS
    for tau, partition in enumerate(matches.partition.T):
        counts = np.bincount(cell[partition <= LOCALIZATION_ERROR].ravel(), minlength=cells)
        below = counts.reshape(-1, BINS).cumsum(1)
        below = below[below[:, -1] > 0]
        gap = (below[:, :-1] / below[:, -1:] - LEVELS) ** 2
        errors[:, tau] = mean(gap.mean(1)), mean(gap.max(1))
    return errors[0], errors[1]
