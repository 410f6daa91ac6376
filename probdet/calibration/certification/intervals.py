"""The claim on box intervals: the share of true boxes with all four edges inside them.

The intervals form a family that widens with a level. Levels are tested from the widest to the
narrowest, as rules are for precision, with "inside its intervals" in place of "correct".
"""

from typing import Literal, Self

import msgspec
import numpy as np

from probdet.calibration.certification import learn_then_test
from probdet.calibration.certification.units import Units
from probdet.structures import Predictions

Scale = Literal["distribution", "sigma", "size"]

_LEVELS = 1 / (1 + np.exp(-np.linspace(8, -3, 221)))  # evenly spaced in log odds


def nested_intervals(
    predictions: Predictions, scale: Scale, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the family's intervals at one level.

    A calibrated distribution gives its own. Otherwise each edge is widened by the level's odds
    times its scale, which reaches far enough for the heavy tails that a raw Gaussian lacks.

    Args:
        level: between 0 and 1. All that the test needs is that a higher one gives wider intervals.

    Returns:
        The lower and the upper limits (N, 4) of the corners, in pixels.
    """
    if scale == "distribution" and (distribution := predictions.distribution) is not None:
        return distribution.interval(level)
    reach = level / (1 - level) * edge_scales(predictions, scale)
    return predictions.mean - reach, predictions.mean + reach


def edge_scales(predictions: Predictions, scale: Scale) -> np.ndarray:
    """Return (N, 4): each edge's sigma, or the root of the box's size across that edge."""
    if scale == "size" or not len(predictions):
        return np.sqrt(np.tile(predictions.mean[:, 2:] - predictions.mean[:, :2], 2).clip(min=1))
    assert predictions.sigma is not None
    return predictions.sigma.clip(min=0.01)  # so that no interval is empty at every level


class Intervals(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The certified member of `nested_intervals`.

    Attributes:
        coverage: the share of true boxes that the intervals are to hold.
        scale: a calibrated "distribution"'s own intervals, multiples of each edge's "sigma", or
            multiples of the root of the box's "size" across that edge.
        level: the lowest that passed, or None if none did and so no intervals are given.
    """

    coverage: float
    scale: Scale
    level: float | None

    @classmethod
    def certify(
        cls,
        accepted: Predictions,
        true_boxes: np.ndarray,
        unit: np.ndarray,
        units: Units,
        *,
        cap: int,
        coverage: float,
        scale: Scale,
        delta: float,
    ) -> Self:
        """Find the narrowest intervals that are shown to reach `coverage`.

        Args:
            accepted: the N accepted detections that are on an object.
            true_boxes: (N, 4) the corners of their objects, in pixels.
            unit: (N,) each one's number in `units`.
            cap: the most that are accepted in an image.
            delta: the chance allowed for a false claim.
        """
        # A box lies inside at the first so many levels, and outside at all the narrower ones.
        histogram = np.zeros((units.count, len(_LEVELS) + 1))
        np.add.at(histogram, (unit, _levels_that_hold(accepted, true_boxes, scale, _LEVELS)), 1)
        outside = histogram.cumsum(1)[:, :-1]
        boxes = np.bincount(unit, minlength=units.count)[:, None]
        margins = learn_then_test.margins(boxes, boxes - outside, coverage, cap * units.longest)
        last = learn_then_test.last_passed(*units.design_and_test(margins), delta)
        return cls(coverage, scale, None if last is None else float(_LEVELS[last]))

    @property
    def claimed_coverage(self) -> float | None:
        """The coverage, or None if no intervals are given."""
        return None if self.level is None else self.coverage

    def limits(
        self, predictions: Predictions, accepted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the corners' lower and upper limits (N, 4), which are infinite without a level.

        Args:
            accepted: a mask (N,). Only the intervals of format version 1 depend on it.
        """
        if self.level is None:
            unbounded = np.full_like(predictions.mean, np.inf, float)
            return -unbounded, unbounded
        return nested_intervals(predictions, self.scale, self.level)


def _levels_that_hold(
    predictions: Predictions, true_boxes: np.ndarray, scale: Scale, levels: np.ndarray
) -> np.ndarray:
    """Count (N,) at how many of the descending `levels` each true box is inside, by bisection."""
    counts = np.zeros(len(predictions), int)
    if not len(levels) or not len(predictions):
        return counts
    middle = len(levels) // 2
    low, high = nested_intervals(predictions, scale, levels[middle])
    inside = ((low <= true_boxes) & (true_boxes <= high)).all(1)
    counts[inside] = middle + 1
    for rows, undecided in ((inside, levels[middle + 1 :]), (~inside, levels[:middle])):
        counts[rows] += _levels_that_hold(predictions[rows], true_boxes[rows], scale, undecided)
    return counts
