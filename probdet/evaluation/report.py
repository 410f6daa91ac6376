"""The result of an evaluation, as data, JSON and a table."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from probdet.evaluation.matching.greedy import match_greedily
from probdet.evaluation.matching.partitions import (
    DUPLICATE,
    LOCALIZATION_ERROR,
    PARTITIONS,
    Matches,
)
from probdet.evaluation.metrics.scores import Scores, true_labels
from probdet.files import PathLike, write_json
from probdet.structures import AlignedDetections

FORMAT_VERSION = 1

Section = dict[str, float | None]


class Details(NamedTuple):
    """What the report's figures were computed from.

    Attributes:
        everything: all detections. `kept` are those at or above the score threshold.
        matches, scores: rows that refer to `kept`.
        missed: a mask over the objects of `kept.gt`.
    """

    everything: AlignedDetections
    kept: AlignedDetections
    matches: Matches
    scores: Scores
    missed: np.ndarray

    @property
    def on_object(self) -> np.ndarray:
        """A mask of the rows that `matched` averages over."""
        return self.matches.partition[:, 0] <= LOCALIZATION_ERROR


@dataclass(frozen=True, repr=False)
class Report:
    """docs/metrics.md defines each figure. None stands for one that cannot be computed."""

    protocol: str
    model: str
    images: int
    ap: Section
    score_threshold: float | None
    score_threshold_origin: str
    counts: dict[str, int]
    matched: Section
    family: str | None
    region_radii: list[float] | None
    regions_calibrated: bool
    partitions: dict[str, Section]
    calibration: Section
    singular_covariances: int
    per_class: list[dict[str, Any]]
    per_tau: list[dict[str, Any]]
    further: dict[str, Any]
    notes: list[str]
    details: Details = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        names = (f.name for f in fields(self) if f.name != "details")
        return {"version": FORMAT_VERSION, **{name: getattr(self, name) for name in names}}

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def write_json(self, path: PathLike) -> None:
        write_json(path, self.to_dict())

    def __repr__(self) -> str:
        from probdet.evaluation.tables import report_table

        return report_table(self.to_dict())


def to_builtins(value: Any) -> Any:
    """The same nested value in built-in types, with None for NaN and infinity."""
    if isinstance(value, dict):
        return {key: to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [to_builtins(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


_NAMES = np.array([*PARTITIONS, "ignored", "left_out"], dtype=object)


def detection_results(report: Report) -> dict[str, np.ndarray]:
    """Columns for the kept detections, at IoU 0.5.

    `row` is the detection's row in the predictions, and `detection` that in `details.kept`.
    """
    _, kept, matches, scores, _ = report.details
    used = matches.partition[:, 0] < len(_NAMES) - 1
    matches, label = matches[used], true_labels(kept, matches)[used]
    partition = matches.partition[:, 0]
    verdicts = match_greedily(kept, kept.score)
    return {
        "row": kept.row[matches.detection],
        "detection": matches.detection,
        "object": matches.object,
        "partition": _NAMES[partition],
        "wrong_class": (partition <= DUPLICATE) & (label != kept.label[matches.detection]),
        "correct": verdicts.correct[matches.detection],
        "not_ignored": verdicts.not_ignored[matches.detection],
        "iou": matches.iou,
        "energy_score": scores["reg_energy"][used],
        "nll": scores["reg_nll"][used],
        "entropy": scores["reg_entropy"][used],
    }
