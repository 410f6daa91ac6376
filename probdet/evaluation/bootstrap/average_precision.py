"""Average precision under resampling. Matching does not change with the weights, so is done once.

Shapes: I images, B resamples, H hits of one class.
"""

import numpy as np

from probdet.evaluation.bootstrap.resampling import count_matrix, running
from probdet.structures import GroundTruth

# The share of COCO's 101 recalls that a recall of 0%, between 0 and 1%, 1%, ... has reached.
_REACHED = np.linspace(0, 1, 101).searchsorted(np.arange(201) / 200, "right") / 101


class AveragePrecision:
    """AP at one IoU threshold. It maps image weights (I, B) to values (B,).

    Args:
        image: (N,) the image of each detection.
        ranked: each class's rows by descending score, from `rank_by_class`.
        objects: the objects to be found.
        not_ignored, correct: (N,) masks over the detections.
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
        self._sampled, self._classes = sampled, []
        self._objects = count_matrix(objects.label, objects.image, (classes, images))
        for label, rows in enumerate(ranked):
            rows = rows[not_ignored[rows]]
            if len(hits := np.flatnonzero(correct[rows])):
                # For each hit, how many detections of each image came since the hit before.
                rows = rows[: hits[-1] + 1]
                step = np.cumsum(correct[rows]) - correct[rows]
                since = count_matrix(step, image[rows], (len(hits), images))
                self._classes.append((label, image[rows[hits]], since))

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        objects = self._objects @ weights
        total = np.zeros(weights.shape[1])
        for label, hit_image, since in self._classes:
            hits, ranked_so_far = (
                running(np.add, weights[hit_image]),
                running(np.add, since @ weights),
            )
            precision = np.divide(
                hits, ranked_so_far.clip(min=1, out=ranked_so_far), out=ranked_so_far
            )
            running(np.maximum, precision[::-1])
            precision[:-1] -= precision[1:]  # the envelope, as layers that each end at a recall
            recall = self._recall(hits, objects[label].clip(min=1))
            total += np.einsum("hb,hb->b", precision, recall)
        present = (objects > 0).sum(0)
        return total / np.where(present, present, np.nan)

    def _recall(self, hits: np.ndarray, objects: np.ndarray) -> np.ndarray:
        """Return the (H, B) recall at each hit, overwriting `hits`."""
        if not self._sampled:
            return hits / objects
        percent = np.divide(np.multiply(hits, 100, out=hits), objects, out=hits)
        half_steps = percent.astype(np.uint8) + np.ceil(percent, out=percent).astype(np.uint8)
        return _REACHED.astype(hits.dtype)[half_steps]
