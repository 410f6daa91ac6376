"""The choices in which evaluation protocols differ. Scoring is the same for all."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from probdet.data import Aligned
from probdet.evaluation import harakeh2021, matching
from probdet.evaluation.matching import Matches


def _mean_of_positive(per_class: np.ndarray) -> float | None:
    return float(per_class[per_class > 0].mean()) if (per_class > 0).any() else None


@dataclass(frozen=True)
class Protocol:
    """
    Attributes:
        match: pairs detections with objects, and marks the missed objects.
        confidence: what the score threshold applies to.
        mean_threshold: one threshold from each class's best, which is -1 if it has no objects.
        jitter: added to the covariance's diagonal for the box scores, in square pixels.
    """

    match: Callable[[Aligned], tuple[Matches, np.ndarray]] = matching.match
    confidence: Callable[[Aligned], np.ndarray] = lambda found: found.score
    mean_threshold: Callable[[np.ndarray], float | None] = _mean_of_positive
    jitter: float = 0.0


PROTOCOLS = {
    "default": Protocol(),
    "harakeh2021": Protocol(
        harakeh2021.match, harakeh2021.confidence, harakeh2021.mean_threshold, jitter=0.01
    ),
}
