"""Average precision under resampling. Matching does not change with the weights, so is done once.

Shapes: I images, B resamples, T IoU thresholds, H hits of one class.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from probdet.evaluation.bootstrap.resampling import count_matrix, running
from probdet.structures import GroundTruth
from probdet.threads import WORKERS

# The share of COCO's 101 recalls that a recall of 0%, between 0 and 1%, 1%, ... has reached.
_REACHED = np.linspace(0, 1, 101).searchsorted(np.arange(201) / 200, "right") / 101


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
                verdicts = not_ignored[:, rows], correct[:, rows]
                self._classes[label] = _ClassAP(image[rows], images, *verdicts, sampled)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        objects = self._objects @ weights

        def of_class(label: int) -> np.ndarray:
            return self._classes[label](weights, objects[label].clip(min=1))

        with ThreadPoolExecutor(WORKERS) as pool:
            zeros = np.zeros((self._thresholds, weights.shape[1]))
            total = sum(pool.map(of_class, self._classes), zeros)
        present = (objects > 0).sum(0)
        return total / np.where(present, present, np.nan)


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
        self._image, self._sampled = image, sampled
        self._hits = [np.flatnonzero(mask) for mask in correct]
        self._ignored = [np.flatnonzero(~mask) for mask in not_ignored]
        # For each row that is a hit anywhere, how many of each image came since the one before.
        is_hit = correct.any(0)
        self._step = np.cumsum(is_hit) - is_hit
        self._since = count_matrix(self._step, image, (int(is_hit.sum()), images))

    def __call__(self, weights: np.ndarray, objects: np.ndarray) -> np.ndarray:
        """Return the (T, B) AP, given the class's (B,) numbers of objects."""
        all_so_far = running(np.add, self._since @ weights)
        ap = np.zeros((len(self._hits), weights.shape[1]))
        for tau, (hit_rows, ignored) in enumerate(zip(self._hits, self._ignored, strict=True)):
            so_far = all_so_far[self._step[hit_rows]]
            if len(ignored):
                ignored_so_far = running(np.add, weights[self._image[ignored]])
                later = hit_rows.searchsorted(ignored[0])
                so_far[later:] -= ignored_so_far[ignored.searchsorted(hit_rows[later:]) - 1]
            hits = running(np.add, weights[self._image[hit_rows]])
            precision = np.divide(hits, so_far.clip(min=1, out=so_far), out=so_far)
            running(np.maximum, precision[::-1])
            precision[:-1] -= precision[1:]  # the envelope, as layers that each end at a recall
            ap[tau] = np.einsum("hb,hb->b", precision, self._recall(hits, objects))
        return ap

    def _recall(self, hits: np.ndarray, objects: np.ndarray) -> np.ndarray:
        """Return the (H, B) recall at each hit, overwriting `hits`."""
        if not self._sampled:
            return hits / objects
        percent = np.divide(np.multiply(hits, 100, out=hits), objects, out=hits)
        half_steps = percent.astype(np.uint8) + np.ceil(percent, out=percent).astype(np.uint8)
        return _REACHED.astype(hits.dtype).take(half_steps)
