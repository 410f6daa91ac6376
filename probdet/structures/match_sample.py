"""A small sample of detections and objects, on which other readings of a file are tried.

A reading is preferred only if it makes detections fit their own images' objects. No reading does
that for a bad detector, which is therefore never refused.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from probdet.structures.box_formats import BOX_FORMATS, can_be, evenly_spaced, to_pixels
from probdet.structures.ground_truth import GroundTruth
from probdet.structures.ordering import places_in_runs, sort_order
from probdet.structures.overlaps import best_overlaps, first_of_each

_MOST_IMAGES = 300
_MOST_OBJECTS = 3000
_MOST_PER_IMAGE = 50  # detections
_MATCH = 0.5  # IoU


@dataclass(frozen=True)
class MatchSample:
    """The top-scoring detections of some images, with those images' objects.

    Attributes:
        detection, detection_image: (D,) rows of the predictions, best first in each image, and
            their rows of `gt.images`.
        object, object_image: (M,) rows of the ground truth, and their rows of `gt.images`.
    """

    detection: np.ndarray
    detection_image: np.ndarray
    object: np.ndarray
    object_image: np.ndarray

    @classmethod
    def draw(cls, gt: GroundTruth, image: np.ndarray, score: np.ndarray, size: int = 1) -> Self:
        """Sample from detections with these (N,) rows of `gt.images`, or -1, and (N,) scores.

        `size` multiplies the limits on the numbers of images and objects.
        """
        # The last entry of each array stands for the row -1.
        objects = np.bincount(gt.image[~gt.crowd], minlength=len(gt.images) + 1)
        is_detected = np.zeros(len(objects), bool)
        is_detected[image] = True
        usable = np.flatnonzero(is_detected & (objects > 0))
        affordable = size * _MOST_OBJECTS * len(usable) // max(int(objects[usable].sum()), 1)
        count = min(size * _MOST_IMAGES, max(affordable, 2))
        is_chosen = np.zeros(len(objects), bool)
        is_chosen[usable[evenly_spaced(len(usable), count)]] = True

        rows = np.flatnonzero(is_chosen[image])
        rows = rows[sort_order(image[rows], -score[rows])]
        rank = places_in_runs(image[rows])
        rows = rows[rank < np.minimum(objects[image[rows]] + 1, _MOST_PER_IMAGE)]
        object_rows = np.flatnonzero(is_chosen[gt.image] & ~gt.crowd)
        return cls(rows, image[rows], object_rows, gt.image[object_rows])

    def overlaps(self, boxes: np.ndarray, true_boxes: np.ndarray) -> np.ndarray:
        """Return the (D,) best IoU of the detections' (D, 4) boxes with the objects' (M, 4)."""
        return best_overlaps(boxes, self.detection_image, true_boxes, self.object_image)[1]

    def pairs(self, boxes: np.ndarray, true_boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of detections and of the objects that they match, whatever the class."""
        nearest, iou = best_overlaps(boxes, self.detection_image, true_boxes, self.object_image)
        matched = np.flatnonzero(iou >= _MATCH)
        matched = matched[first_of_each(nearest[matched])]
        return self.detection[matched], self.object[nearest[matched]]

    def fits_well(self, iou: np.ndarray) -> bool:
        """Tell whether so many objects are met closely that no other reading is worth trying."""
        return bool(np.count_nonzero(iou >= 0.7) >= 0.5 * min(len(iou), len(self.object)))

    def gain(self, before: np.ndarray, boxes: np.ndarray, true_boxes: np.ndarray) -> float:
        """Return how much IoU another reading adds to `before`, or 0 if that could be chance."""
        after = self.overlaps(boxes, true_boxes)
        wins = np.count_nonzero((after >= _MATCH) & (after > before + 0.2))
        losses = np.count_nonzero((before >= _MATCH) & (before > after + 0.2))
        possible = min(len(after), len(self.object))
        needed = max(min(max(4, 0.5 * possible), 15), 0.1 * possible)
        if wins < needed + 5 * losses:
            return 0.0
        # Boxes that fit another image's objects as well are merely of a likely size and place.
        images = np.unique(self.detection_image)
        if len(images) > 1 and np.median(after[after >= _MATCH]) < 0.75:
            neighbour = np.roll(images, 1)[np.searchsorted(images, self.detection_image)]
            by_chance = best_overlaps(boxes, neighbour, true_boxes, self.object_image)[1]
            if wins < 3 * np.count_nonzero(by_chance >= _MATCH):
                return 0.0
        return max(float((after - before).sum()), 0.0)


def possible_readings(numbers: np.ndarray, sides: np.ndarray) -> dict[str, np.ndarray]:
    """Return (N, 4) corners in pixels for each format that the (N, 4) numbers can have."""
    return {
        box_format: to_pixels(numbers, box_format, sides)
        for box_format in BOX_FORMATS
        if can_be(numbers, box_format, sides)
    }
