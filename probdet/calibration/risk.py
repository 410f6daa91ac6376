"""Risk against coverage: how many of the accepted detections are wrong, as more are accepted."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from probdet.calibration.outcomes import verdicts
from probdet.data import (
    Aligned,
    GroundTruth,
    Predictions,
    align,
    read_ground_truth,
    read_predictions,
)
from probdet.errors import InputError
from probdet.evaluation import bootstrap
from probdet.evaluation.report import plain
from probdet.evaluation.tables import estimate, table
from probdet.files import PathLike

COVERAGES = np.arange(1, 51) / 50


class Ranking:
    """Detections in order of acceptance. Methods take image weights (I, B) and return (B,)."""

    def __init__(self, found: Aligned, priority: np.ndarray) -> None:
        self.counts, self.correct, _ = verdicts(found, priority)
        rows = np.flatnonzero(self.counts)
        rows = rows[np.argsort(-priority[rows], kind="stable")]
        self._image, self._wrong = found.image[rows], ~self.correct[rows]
        self._once = np.ones((len(found.gt.images), 1))

    def _running(self, weights: np.ndarray | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each resample, the number accepted and the risk after each detection."""
        for column in (self._once if weights is None else weights).T:
            weight = column[self._image].astype(float)
            accepted = weight.cumsum()
            yield accepted, (weight * self._wrong).cumsum() / accepted.clip(min=1)

    def area(self, weights: np.ndarray | None = None) -> np.ndarray:
        """The mean risk over all coverages. Lower is better."""
        return np.array([_area(*running) for running in self._running(weights)])

    def summary(self, precision: float, weights: np.ndarray | None = None) -> np.ndarray:
        """(B, 2 + coverages): the area, the most detections with `precision`, and the curve."""
        return np.array(
            [
                [
                    _area(n, risk),
                    n[risk <= 1 - precision + 1e-12].max(initial=0),
                    *np.interp(COVERAGES * n[-1], n, risk),
                ]
                for n, risk in self._running(weights)
            ]
        )


def _area(accepted: np.ndarray, risk: np.ndarray) -> float:
    return risk @ np.diff(accepted, prepend=0) / max(accepted[-1], 1)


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
        shown = [
            index
            for index, share in enumerate(self.coverages)
            if round(share * 100) in (10, 20, 50)
        ]
        rows = [
            ["area under the curve", *(estimate(o["area"]) for o in self.orders.values())],
            [
                f"kept at precision {self.target_precision}",
                *(estimate(o["kept"]) for o in self.orders.values()),
            ],
            *(
                [
                    f"risk at {self.coverages[i]:.0%} accepted",
                    *(estimate(o["risk"][i]) for o in self.orders.values()),
                ]
                for i in shown
            ),
        ]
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
        rankings["hardness"] = Ranking(
            found, -predictions.extras["hardness"][found.row].astype(float)
        )

    figures = {}
    for name, ranking in rankings.items():  # row 0 is the data as it is; the others are resamples
        draws = [None, *bootstrap.resamples(len(found.gt.images), resamples)]
        figures[name] = np.vstack([ranking.summary(target_precision, weights) for weights in draws])
    if "hardness" in figures:
        figures["difference"] = figures["hardness"] - figures["score"]
    orders = {}
    for name, values in figures.items():
        area, kept, *risk = (bootstrap.interval(v[0], v[1:])._asdict() for v in values.T)
        orders[name] = {"area": area, "kept": {k: round(v) for k, v in kept.items()}, "risk": risk}
    detections = int(rankings["score"].counts.sum())
    return RiskReport(target_precision, detections, COVERAGES.tolist(), plain(orders))
