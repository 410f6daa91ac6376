"""The result of an evaluation, as data, JSON and a table."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from probdet.evaluation.matching.greedy import match_greedily
from probdet.evaluation.matching.partitions import (
    DUPLICATE,
    LEFT_OUT,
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
        """The (R,) mask of the matches that have an object, which `matched` averages over."""
        return self.matches.partition[:, 0] <= LOCALIZATION_ERROR


@dataclass(frozen=True, repr=False)
class Report:
    """The figures of one evaluation. docs/metrics.md defines each; None means undefined.

    Attributes:
        protocol, model, images: the protocol's and the model's name, and the number of images.
        ap: COCO's twelve numbers, and `challenge_AP` on Open Images. LVIS adds `APr`, `APc` and
            `APf`, and has `AR300` in place of `AR100`.
        score_threshold, score_threshold_origin: which detections were kept, and why those.
        counts: the size of each partition at an IoU of 0.5, and the number of missed objects.
        matched: box scores, coverage and the regions' width, over all detections on an object.
        family: the family of the box distributions, such as "gaussian" or "edge_mixture".
        region_radii: the Mahalanobis radii of the 50%, 90% and 95% regions, if they are ellipsoids.
        regions_calibrated: whether the regions' levels were set on real errors.
        partitions: the scores of true positives, duplicates, localization errors and false
            positives. `per_class` and `per_tau` divide them by class and by IoU threshold.
        calibration: the calibration errors of class vectors and of boxes.
        singular_covariances: how many kept detections have no density.
        further: the optional metrics, and the sections `shift` and `certificate`.
        notes: what a reader of the figures should know.
        details: the detections, matches and scores behind the figures. They are not in the JSON.

    Example:
        >>> report = probdet.evaluate("test.json", "test.parquet")  # doctest: +SKIP
        >>> report.matched["reg_energy"]  # doctest: +SKIP
        >>> report.write_json("report.json")  # doctest: +SKIP
    """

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
        """Return the figures in built-in types, as the JSON has them."""
        names = (f.name for f in fields(self) if f.name != "details")
        return {"version": FORMAT_VERSION, **{name: getattr(self, name) for name in names}}

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def write_json(self, path: PathLike) -> None:
        """Write the figures to the JSON file `path`."""
        write_json(path, self.to_dict())

    def __repr__(self) -> str:
        from probdet.evaluation.tables import report_table

        return report_table(self.to_dict())


def to_builtins(value: Any) -> Any:
    """Return the same nested value in built-in types, with None for NaN and infinity."""
    if isinstance(value, dict):
        return {key: to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [to_builtins(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


_PARTITION_NAMES = np.array([*PARTITIONS, "ignored"], dtype=object)


def detection_results(report: Report) -> dict[str, np.ndarray]:
    """Return the outcome of each kept detection at an IoU of 0.5.

    Returns:
        Columns of equal length:

        - `row` in the predictions, and `detection`, the row in `report.details.kept`;
        - `object`, the row in the ground truth or -1, and `iou` with it;
        - `partition` by name, and `wrong_class` for a well-placed box of another class;
        - `correct` and `not_ignored`, the verdicts of `match_greedily`;
        - `energy_score` in pixels, and `nll` and `entropy` in nats.
    """
    _, kept, matches, scores, _ = report.details
    used = matches.partition[:, 0] != LEFT_OUT
    matches, label = matches[used], true_labels(kept, matches)[used]
    partition = matches.partition[:, 0]
    verdicts = match_greedily(kept, kept.score)
    return {
        "row": kept.row[matches.detection],
        "detection": matches.detection,
        "object": matches.object,
        "partition": _PARTITION_NAMES[partition],
        "wrong_class": (partition <= DUPLICATE) & (label != kept.label[matches.detection]),
        "correct": verdicts.correct[matches.detection],
        "not_ignored": verdicts.not_ignored[matches.detection],
        "iou": matches.iou,
        "energy_score": scores["reg_energy"][used],
        "nll": scores["reg_nll"][used],
        "entropy": scores["reg_entropy"][used],
    }
