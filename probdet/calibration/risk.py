"""Risk against coverage: how many of the accepted detections are wrong, as more are accepted."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from probdet.calibration.certification.rule import priority
from probdet.calibration.ranking import COVERAGES, Ranking
from probdet.data import align, read_ground_truth, read_predictions
from probdet.errors import InputError
from probdet.evaluation.bootstrap import resampling
from probdet.evaluation.report import to_builtins
from probdet.evaluation.tables import estimate, table
from probdet.files import PathLike
from probdet.structures import GroundTruth, Predictions


@dataclass(frozen=True, repr=False)
class RiskReport:
    """`orders` holds, for "score", "hardness" and their "difference": `area`, `kept` and `risk`.

    Each figure has a `value`, and the `low` and `high` of a 95% paired bootstrap over images.
    `risk` lists one for each of `coverages`.
    """

    target_precision: float
    detections: int
    coverages: list[float]
    orders: dict[str, dict[str, Any]]

    def to_dict(self) -> dict[str, Any]:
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
    """Accepting by least hardness, if there is such a column, against accepting by score."""
    gt, predictions = read_ground_truth(gt), read_predictions(predictions)
    found = align(gt, predictions, **alignment)
    rankings = {"score": Ranking(found, found.score)}
    if not rankings["score"].counts.any():
        raise InputError(f"{predictions.source} has no detections to rank.")
    if "hardness" in predictions.extras:
        rankings["hardness"] = Ranking(found, priority(predictions, "hardness")[found.row])

    figures = {}
    for name, ranking in rankings.items():  # row 0 is the data as it is; the others are resamples
        blocks = resampling.resamples(len(found.gt.images), resamples)
        drawn = (ranking.resampled(target_precision, weights) for weights in blocks)
        figures[name] = np.vstack([ranking.summary(target_precision), *drawn])
    if "hardness" in figures:
        figures["difference"] = figures["hardness"] - figures["score"]
    detections, orders = int(rankings["score"].counts.sum()), {}
    for name, values in figures.items():
        area, kept, *risk = (resampling.interval(column[0], column[1:]) for column in values.T)
        least = -1 if name == "difference" else 0
        kept = kept.within(least * detections, detections)
        area, *risk = (share.within(least, 1) for share in (area, *risk))
        orders[name] = {
            "area": area._asdict(),
            "kept": {key: round(count) for key, count in kept._asdict().items()},
            "risk": [share._asdict() for share in risk],
        }
    return RiskReport(target_precision, detections, COVERAGES.tolist(), to_builtins(orders))
