"""Average precision under resampling. Matching does not change with the weights, so is done once.

Shapes: I images, B resamples, T IoU thresholds, H hits of one class, P peaks.
"""

from typing import NamedTuple

import numpy as np

from probdet.distributions.arrays import row_blocks
from probdet.evaluation.bootstrap.resampling import count_matrix, running
from probdet.evaluation.metrics.coco_ap import COCO_RECALLS
from probdet.structures import GroundTruth
from probdet.threads import map_on_cores

# Some of COCO's recalls, such as 0.07, are rounded up, so that just 7 in 100 does not reach them.
_IS_ROUNDED_UP = np.arange(101) / 100 < COCO_RECALLS
_VALUES_PER_TASK, _FEWEST_RESAMPLES = 1 << 21, 125  # a large class takes a few resamples at a time


class AveragePrecision:
    """AP at some IoU thresholds. It maps image weights (I, B) to values (T, B).

    Args:
        image: (N,) the image of each detection.
        ranked: each class's rows by descending score, from `rank_by_class`.
        objects: the objects to be found.
        not_ignored, correct: (T, N) masks over the detections.
        sampled: read precision at COCO's 101 recalls, not at all of them.
    """

    def __init__(
        self,
        image: np.ndarray,
        ranked: list[np.ndarray],
        objects: GroundTruth,
        not_ignored: np.ndarray,
        correct: np.ndarray,
        sampled: bool,
    ) -> None:
        images, classes = len(objects.images), len(objects.classes)
        self._objects = count_matrix(objects.label, objects.image, (classes, images))
        self._thresholds, self._classes = len(correct), {}
        is_counted, is_hit = not_ignored.any(0), correct.any(0)
        for label, rows in enumerate(ranked):
            if len(hits := np.flatnonzero(is_hit[rows])):
                rows = rows[: hits[-1] + 1]
                rows = rows[is_counted[rows]]
                verdicts = not_ignored.take(rows, 1), correct.take(rows, 1)
                self._classes[label] = _ClassAP(image[rows], images, *verdicts, sampled)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        objects = self._objects @ weights

        def compute(task: tuple[int, slice]) -> np.ndarray:
            label, columns = task
            some = np.ascontiguousarray(weights[:, columns])
            return self._classes[label](some, objects[label, columns].clip(min=1))

        tasks = [
            (label, columns)
            for label, of_class in self._classes.items()
            for columns in row_blocks(
                weights.shape[1], max(_VALUES_PER_TASK // of_class.hits, _FEWEST_RESAMPLES)
            )
        ]
        total = np.zeros((self._thresholds, weights.shape[1]))
        for (_, columns), ap in zip(tasks, map_on_cores(compute, tasks), strict=True):
            total[:, columns] += ap
        present = (objects > 0).sum(0)
        return total / np.where(present, present, np.nan)


class _Curve(NamedTuple):
    """One class's hits at one threshold. Precision can peak only where a run of hits ends.

    Attributes:
        hit_image, ignored_image: the images of the hits and of the ignored detections, in order.
        last_hit: (P,) each peak's index among the hits.
        step: (P,) its index among the detections that are a hit at any threshold.
        ignored_before: (P,) how many ignored detections rank before it.
    """

    hit_image: np.ndarray
    ignored_image: np.ndarray
    last_hit: np.ndarray
    step: np.ndarray
    ignored_before: np.ndarray


class _ClassAP:
    """One class's AP. The arguments are as above, for its detections in order of score.

    Most detections are false positives at every threshold, so the weight of all that rank before a
    hit is summed once. Each threshold then takes away the few that it ignores.
    """

    def __init__(
        self,
        image: np.ndarray,
        images: int,
        not_ignored: np.ndarray,
        correct: np.ndarray,
        sampled: bool,
    ) -> None:
        # For each row that is a hit anywhere, how many of each image came since the one before.
        is_hit = correct.any(0)
        step, self.hits, self._sampled = np.cumsum(is_hit) - is_hit, int(is_hit.sum()), sampled
        self._since = count_matrix(step, image, (self.hits, images))
        self._curves = []
        for counts, is_correct in zip(not_ignored, correct, strict=True):
            hits, ignored = np.flatnonzero(is_correct), np.flatnonzero(~counts)
            ignored_before = ignored.searchsorted(hits)
            peaks = np.flatnonzero(np.diff(hits - ignored_before, append=-1) != 1)
            self._curves.append(
                _Curve(image[hits], image[ignored], peaks, step[hits[peaks]], ignored_before[peaks])
            )

    def __call__(self, weights: np.ndarray, objects: np.ndarray) -> np.ndarray:
        """Return the (T, B) AP, given the class's (B,) numbers of objects."""
        all_so_far = running(np.add, self._since @ weights)
        ap = np.zeros((len(self._curves), weights.shape[1]))
        for tau, curve in enumerate(self._curves):
            if not len(curve.step):
                continue
            so_far = all_so_far.take(curve.step, 0)
            if curve.ignored_before[-1]:
                ignored_so_far = running(np.add, weights.take(curve.ignored_image, 0))
                later = curve.ignored_before.searchsorted(1)
                so_far[later:] -= ignored_so_far.take(curve.ignored_before[later:] - 1, 0)
            so_far += 1e-30  # a resample may have drawn none of these images
            hits = running(np.add, weights.take(curve.hit_image, 0)).take(curve.last_hit, 0)
            precision = np.divide(hits, so_far, out=so_far)
            running(np.maximum, precision[::-1])
            reached, whole = _recalls_reached(hits, objects) if self._sampled else (hits, objects)
            gained = np.einsum("pb,pb->b", precision[1:], reached[1:] - reached[:-1])
            ap[tau] = (precision[0] * reached[0] + gained) / whole
        return ap


def _recalls_reached(hits: np.ndarray, objects: np.ndarray) -> tuple[np.ndarray, int]:
    """Return how many of COCO's recalls the (P, B) `hits` reach, out of how many."""
    percent = np.divide(np.multiply(hits, 100, out=hits), objects, out=hits)
    reached = np.floor(percent)
    exact = np.flatnonzero(reached == percent)
    flat = reached.reshape(-1)
    flat[exact] -= _IS_ROUNDED_UP[flat[exact].astype(int)]
    reached += 1
    return reached, len(_IS_ROUNDED_UP)
