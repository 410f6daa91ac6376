"""Making a certificate: split the images, test thresholds, and size the intervals."""

import re
from typing import Any

import numpy as np

from probdet.calibration import learn_then_test
from probdet.calibration.certificate import DEFAULT_CAP, Certificate, Order, priority, rank_in_image
from probdet.calibration.intervals import Intervals
from probdet.calibration.statement import in_words, shortfall
from probdet.data import (
    Aligned,
    GroundTruth,
    Images,
    Predictions,
    align,
    read_ground_truth,
    read_predictions,
)
from probdet.data.columns import dense_codes
from probdet.data.fitted_images import calibration_images
from probdet.errors import InputError
from probdet.evaluation.verdicts import verdicts
from probdet.files import PathLike

SHARES = {"design": 0.2, "test": 0.55, "intervals": 0.25}
_DESIGN, _TEST, _INTERVALS = range(3)
_GRID = 200


def certify(
    gt: PathLike | GroundTruth,
    predictions: PathLike | Predictions,
    target_precision: float = 0.9,
    confidence: float = 0.9,
    coverage: float = 0.9,
    *,
    max_accepted: int | None = None,
    sequence_pattern: str | None = None,
    seed: int = 0,
    **alignment: Any,
) -> Certificate:
    """Certify on images that the detector was not trained on, or raise `InputError` with why not.

    Args:
        coverage: of the box intervals.
        max_accepted: accept at most so many per image, and certify ordinary pooled precision.
        sequence_pattern: a regular expression. Images whose file names give the same match, or
            the same first group, count as one sequence.
        seed: of the split. Trying several voids the guarantee.
    """
    if not all(0 < share < 1 for share in (target_precision, confidence, coverage)):
        raise InputError("Precision, confidence and coverage must each lie between 0 and 1.")
    if max_accepted is not None and max_accepted < 1:
        raise InputError("--max-accepted must be at least 1.")
    gt, predictions = read_ground_truth(gt), read_predictions(predictions)
    found = align(gt, predictions, **alignment)
    # What a calibration learned from these very images cannot be tested on them. The order of
    # scores is safe, since calibration does not change it.
    reused = bool(calibration_images(found.gt.images, predictions).any())
    order: Order = "hardness" if "hardness" in predictions.extras and not reused else "score"
    has_sigma = found.covariance is not None and found.covariance.any() and not reused
    ranking = priority(predictions, order)
    found = found.replace(score=ranking[found.row])
    if max_accepted:
        everywhere = rank_in_image(dense_codes(predictions.image_id), ranking)
        found = found[everywhere[found.row] < max_accepted]

    rng, cap = np.random.default_rng(seed), max_accepted or DEFAULT_CAP
    unit = _units(found.gt.images, sequence_pattern)
    noun = "sequences" if sequence_pattern else "images"
    role = _roles(unit.max(initial=-1) + 1, rng)
    grid = _grid(found.score[role[unit[found.image]] == _DESIGN])
    margins = _margins(found, unit, grid, target_precision, cap)
    last = _last_certified(margins, role, 1 - confidence)
    if last is None:
        needed = learn_then_test.units_needed(margins, 1 - confidence) / SHARES["test"]
        raise shortfall(needed, len(margins), noun, target_precision, confidence)

    chosen = _one_image_each(unit, role == _INTERVALS, rng)
    accepted = found[chosen[found.image] & (found.score >= grid[last])]
    certificate = Certificate(
        model=predictions.metadata.model,
        statement=[],
        target_precision=target_precision,
        confidence=confidence,
        order=order,
        threshold=float(grid[last] if order == "score" else -grid[last]),
        cap=cap,
        pooled=max_accepted is not None,
        images={name: int((role[unit] == index).sum()) for index, name in enumerate(SHARES)},
        intervals=Intervals.fit(accepted, coverage, "sigma" if has_sigma else "size"),
    )
    certificate.statement.extend([*in_words(certificate, noun, reused), *found.notes])
    return certificate


def _units(images: Images, pattern: str | None) -> np.ndarray:
    """Each image's independent unit, numbered from 0."""
    if pattern is None:
        return np.arange(len(images))
    try:
        found = [re.search(pattern, name) for name in images.file_name]
    except re.error as error:
        raise InputError(f"--sequence-pattern is not a regular expression: {error}.") from None
    if None in found:
        raise InputError(
            f"--sequence-pattern does not match {images.file_name[found.index(None)]!r}."
        )
    return dense_codes(np.array([m[min(m.re.groups, 1)] for m in found if m], dtype=object))


def _roles(units: int, rng: np.random.Generator) -> np.ndarray:
    """For each unit, at random, which of `SHARES` it belongs to."""
    return np.searchsorted(np.cumsum(list(SHARES.values())) * units, rng.permutation(units) + 0.5)


def _last_certified(margins: np.ndarray, role: np.ndarray, delta: float) -> int | None:
    if len(set(role)) < len(SHARES):
        return None
    design, test = margins[role == _DESIGN], margins[role == _TEST]
    return learn_then_test.loosest_certified(design, test, delta)


def _one_image_each(unit: np.ndarray, wanted: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A mask of one image per wanted unit: a sequence's images are not exchangeable."""
    shuffled = rng.permutation(len(unit))
    chosen = np.zeros(len(unit), bool)
    chosen[shuffled[np.unique(unit[shuffled], return_index=True)[1]][wanted]] = True
    return chosen


def _grid(values: np.ndarray) -> np.ndarray:
    """Thresholds from strict to loose, denser among the top, where the answer usually lies."""
    if not len(values):
        return np.array([np.inf])
    return np.unique(np.quantile(values, 1 - np.linspace(0, 1, _GRID) ** 2, method="lower"))[::-1]


def _margins(
    found: Aligned, unit: np.ndarray, grid: np.ndarray, precision: float, cap: int
) -> np.ndarray:
    """(units, thresholds). A sequence has the mean of its images' margins."""
    counts, correct, _ = verdicts(found, found.score)
    cell = found.image * (len(grid) + 1) + np.searchsorted(-grid, -found.score)
    accepted, hits = (
        np.bincount(cell[rows], minlength=len(unit) * (len(grid) + 1))
        .reshape(len(unit), -1)
        .cumsum(1)
        for rows in (counts, correct)
    )
    total = np.zeros((unit.max() + 1, len(grid)))
    np.add.at(total, unit, learn_then_test.margins(accepted, hits, precision, cap)[:, :-1])
    return total / np.bincount(unit)[:, None]
