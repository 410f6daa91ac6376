"""The default protocol's matcher: each detection against the object that it overlaps most."""

from dataclasses import dataclass

import numpy as np

from probdet.structures import AlignedDetections, GroundTruth
from probdet.structures.boxes import share_inside
from probdet.structures.columns import Columns, positions, rows_by_group
from probdet.structures.hierarchy import is_verified
from probdet.structures.overlaps import Measure, best_overlaps

TAUS = np.linspace(0.5, 0.95, 10).round(2)
MIN_IOU = 0.1  # at or below this, a detection is on no object

PARTITIONS = ("true_positive", "duplicate", "localization_error", "false_positive")
TRUE_POSITIVE, DUPLICATE, LOCALIZATION_ERROR, FALSE_POSITIVE, IGNORED, LEFT_OUT = range(6)


@dataclass(frozen=True, eq=False)
class Matches(Columns):
    """One row for each pairing of a detection with an object, or with none.

    Attributes:
        detection: (R,) row of the detections.
        object: (R,) row of the ground truth, or -1.
        iou: (R,).
        partition: (R, 10), the code at each of `TAUS`.
    """

    detection: np.ndarray
    object: np.ndarray
    iou: np.ndarray
    partition: np.ndarray


def match(found: AlignedDetections) -> tuple[Matches, np.ndarray]:
    """One row per detection, in their order; and a mask of the missed objects."""
    gt = found.gt
    best, iou = nearest_objects(gt, found.image, found.mean)
    ignored = ((iou < 0.5) & in_crowd(found)) | ~is_verified(gt, found.image, found.label)
    best = np.where((iou > MIN_IOU) & ~ignored, best, -1)

    poor = np.where(ignored, IGNORED, np.where(best < 0, FALSE_POSITIVE, LOCALIZATION_ERROR))
    partition = np.repeat(poor.astype(np.int8)[:, None], len(TAUS), 1)
    close = np.flatnonzero((iou >= 0.5) & ~ignored)
    close = close[np.lexsort((-found.score[close], best[close]))]
    partition[close] = LEFT_OUT
    for column, tau in enumerate(TAUS):
        rows = close[iou[close] >= tau]
        is_first = np.diff(best[rows], prepend=-1) != 0
        partition[rows, column] = np.where(is_first, TRUE_POSITIVE, DUPLICATE)

    missed = ~gt.crowd
    missed[best[best >= 0]] = False
    return Matches(np.arange(len(found)), best, iou, partition), missed


def matches_on_objects(found: AlignedDetections) -> Matches:
    """The rows of `match` that have an object."""
    matches = match(found)[0]
    return matches[matches.object >= 0]


def nearest_objects(
    gt: GroundTruth, image: np.ndarray, boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each box's non-crowd object of highest IoU, of any class (or -1), and that IoU."""
    objects = np.flatnonzero(~gt.crowd)
    best, iou = best_overlaps(boxes, image, gt.box[objects], gt.image[objects])
    return np.append(objects, -1)[best], iou


def rank_by_class(found: AlignedDetections, ties: np.ndarray) -> list[np.ndarray]:
    """Each class's rows by descending score, and then by `ties`."""
    order = np.lexsort((ties, -found.score))
    return [order[rows] for rows in rows_by_group(found.label[order], len(found.gt.classes))]


def in_crowd(found: AlignedDetections) -> np.ndarray:
    """Whether half of each detection lies in one crowd region of its class."""
    crowds = found.gt[found.gt.crowd]
    return best_of_class(found, crowds, share_inside)[1] >= 0.5


def best_of_class(
    found: AlignedDetections, objects: GroundTruth, measure: Measure
) -> tuple[np.ndarray, np.ndarray]:
    """As `best_overlaps`, among the objects of each detection's image and class."""
    count = len(objects.classes)
    keys, group = np.unique(objects.image * count + objects.label, return_inverse=True)
    own = positions(found.image * count + found.label, keys)
    return best_overlaps(found.mean, own, objects.box, group, measure)
