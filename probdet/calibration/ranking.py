"""Detections in order of acceptance, and the risk so far: the share of them that is wrong.

Shapes: S steps, I images, B resamples.
"""

import numpy as np

from probdet.evaluation.bootstrap.resampling import count_matrix, running
from probdet.evaluation.matching.greedy import match_greedily
from probdet.structures import AlignedDetections

COVERAGES = np.arange(1, 51) / 50

_RESAMPLED_STEPS = 4000


class Ranking:
    def __init__(self, found: AlignedDetections, priority: np.ndarray) -> None:
        self.counts, self.correct, _ = match_greedily(found, priority)
        rows = np.flatnonzero(self.counts)
        rows = rows[np.argsort(-priority[rows], kind="stable")]
        self._image, self._wrong = found.image[rows], ~self.correct[rows]

    @property
    def area(self) -> float:
        """The mean risk over all coverages. Lower is better."""
        return float(self.summary(1.0)[0])

    def summary(self, precision: float) -> np.ndarray:
        """The area, the most detections that have `precision`, and the risk at `COVERAGES`."""
        return _summary(np.arange(1.0, len(self._wrong) + 1), self._wrong.cumsum(), precision)

    def resampled(self, precision: float, weights: np.ndarray) -> np.ndarray:
        """(B, 2 + coverages): `summary` under image weights (I, B).

        Detections are accepted in steps that grow with the root of their rank, as the noise does.
        """
        share = np.arange(len(self._image)) / len(self._image)
        step = (_RESAMPLED_STEPS * np.sqrt(share)).astype(int)
        shape = _RESAMPLED_STEPS, len(weights)
        accepted, wrong = (
            running(np.add, count_matrix(step[rows], self._image[rows], shape) @ weights)
            for rows in (slice(None), self._wrong)
        )
        columns = zip(accepted.T.astype(float), wrong.T, strict=True)
        return np.array([_summary(*column, precision) for column in columns])


def _summary(accepted: np.ndarray, wrong: np.ndarray, precision: float) -> np.ndarray:
    """From how many are accepted, and how many of those are wrong, after each step (S,)."""
    risk = wrong / accepted.clip(min=1)
    area = risk @ np.diff(accepted, prepend=0) / max(accepted[-1], 1)
    kept = accepted[risk <= 1 - precision + 1e-12].max(initial=0)
    return np.r_[area, kept, np.interp(COVERAGES * accepted[-1], accepted, risk)]
