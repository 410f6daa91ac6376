"""Risk against coverage: how many of the accepted detections are wrong, as more are accepted.

Here, as in selective classification, "coverage" is the share of detections that is accepted.
Shapes: S steps, I images, B resamples.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from probdet.calibration.certification.rule import priority
from probdet.data import align, read_ground_truth, read_predictions
from probdet.errors import InputError
from probdet.evaluation.bootstrap import resampling
from probdet.evaluation.bootstrap.running_sums import LongRunningSums, narrowed
from probdet.evaluation.matching.greedy import match_greedily
from probdet.evaluation.report import to_builtins
from probdet.evaluation.tables import estimate, table
from probdet.files import PathLike
from probdet.structures import AlignedDetections, GroundTruth, Predictions

COVERAGES = np.arange(1, 51) / 50
_RESAMPLED_STEPS = 4000


@dataclass(frozen=True, repr=False)
class RiskReport:
    """What `risk_coverage` returns. `print` gives a table.

    Attributes:
        target_precision: the precision at which `kept` is counted.
        detections: how many were ranked.
        coverages: the shares of detections at which `risk` is given.
        orders: for "score", "hardness" and their "difference": the `area` under the curve, how
            many detections are `kept`, and the `risk` at each coverage. Each figure has a `value`,
            and the `low` and `high` of a 95% paired bootstrap over images.
    """

    target_precision: float
    detections: int
    coverages: list[float]
    orders: dict[str, dict[str, Any]]

    def to_dict(self) -> dict[str, Any]:
        """Return the figures as plain values, for JSON."""
        return {"version": 1, **vars(self)}

    def __repr__(self) -> str:
        orders = self.orders.values()
        figures = {
            "area under the curve": [order["area"] for order in orders],
            f"kept at precision {self.target_precision}": [order["kept"] for order in orders],
        }
        for share in (0.1, 0.2, 0.5):
            index = self.coverages.index(share)
            figures[f"risk at {share:.0%} accepted"] = [order["risk"][index] for order in orders]
        rows = ([name, *map(estimate, entries)] for name, entries in figures.items())
        caption = f"Of {self.detections} detections, with 95% intervals from resampling images."
        return f"{table(['Accepting by', *self.orders], rows)}\n{caption}"


def risk_coverage(
    gt: PathLike | GroundTruth,
    predictions: PathLike | Predictions,
    target_precision: float = 0.9,
    resamples: int = 500,
    **alignment: Any,
) -> RiskReport:
    """Compare accepting detections by least hardness with accepting them by highest score.

    Args:
        gt: the annotations, or their file.
        predictions: the detections. Without a `hardness` column, only the score is ranked.
        target_precision: at which to count how many detections each order keeps.
        resamples: of the images, for the intervals.
        alignment: how to join the two, as for `evaluate`.

    Returns:
        Both curves and their difference, with intervals.
    """
    gt, predictions = read_ground_truth(gt), read_predictions(predictions, defer_vectors=True)
    detections = align(gt, predictions, **alignment)
    rankings = {"score": Ranking(detections, detections.score)}
    if not (count := len(rankings["score"])):
        raise InputError(f"{predictions.source} has no detections to rank.")
    if "hardness" in predictions.extras:
        rankings["hardness"] = Ranking(
            detections, priority(predictions, "hardness")[detections.row]
        )

    figures = {}
    for name, ranking in rankings.items():  # row 0 is the data as it is; the others are resamples
        blocks = resampling.resamples(len(detections.gt.images), resamples)
        resampled = (ranking.resampled(target_precision, weights) for weights in blocks)
        figures[name] = np.vstack([ranking.summary(target_precision), *resampled])
    if "hardness" in figures:
        figures["difference"] = figures["hardness"] - figures["score"]

    orders = {}
    for name, values in figures.items():
        area, kept, *risk = (resampling.interval(column[0], column[1:]) for column in values.T)
        least = -1 if name == "difference" else 0
        kept = kept.within(least * count, count)
        orders[name] = {
            "area": area.within(least, 1)._asdict(),
            "kept": {key: round(number) for key, number in kept._asdict().items()},
            "risk": [share.within(least, 1)._asdict() for share in risk],
        }
    return RiskReport(target_precision, count, COVERAGES.tolist(), to_builtins(orders))


class Ranking:
    """Detections in the order of their acceptance, which is also the order of their matching.

    Args:
        detections: N of them. Those that evaluation ignores are left out.
        priority: (N,), of which the higher is accepted sooner.
    """

    def __init__(self, detections: AlignedDetections, priority: np.ndarray) -> None:
        not_ignored, correct, _ = match_greedily(detections, priority)
        rows = np.flatnonzero(not_ignored)
        rows = rows[np.argsort(-priority[rows], kind="stable")]
        self._image, self._wrong = detections.image[rows], ~correct[rows]

    def __len__(self) -> int:
        return len(self._wrong)

    def summary(self, precision: float) -> np.ndarray:
        """Return the area, the most detections that have `precision`, and each coverage's risk."""
        return _summary(np.arange(1.0, len(self) + 1), self._wrong.cumsum(), precision)

    def resampled(self, precision: float, weights: np.ndarray) -> np.ndarray:
        """Return (B, 2 + coverages), the `summary` under each column of image weights (I, B).

        Detections are accepted in steps that grow with the root of their rank, as the noise does.
        """
        step = (_RESAMPLED_STEPS * np.sqrt(np.arange(len(self)) / len(self))).astype(int)
        weights = narrowed(weights)

        def running_count(rows: np.ndarray | slice) -> np.ndarray:
            ends = step[rows].searchsorted(np.arange(_RESAMPLED_STEPS), "right")
            return LongRunningSums(self._image[rows], ends)(weights).T

        accepted, wrong = running_count(slice(None)).astype(float), running_count(self._wrong)
        return np.array([_summary(*pair, precision) for pair in zip(accepted, wrong, strict=True)])


def _summary(accepted: np.ndarray, wrong: np.ndarray, precision: float) -> np.ndarray:
    """Sum up a curve from the (S,) numbers of accepted and of wrong detections after each step."""
    risk = wrong / accepted.clip(min=1)
    area = risk @ np.diff(accepted, prepend=0) / max(accepted[-1], 1)
    kept = accepted[risk <= 1 - precision + 1e-12].max(initial=0)
    return np.r_[area, kept, np.interp(COVERAGES * accepted[-1], accepted, risk)]
