"""COCO's average precision and greedy matching, computed by ultrafast-pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ultrafast_pycocotools import COCO, COCOeval

from probdet.data import Aligned, GroundTruth
from probdet.data.boxes import to_xywh
from probdet.data.hierarchy import is_verified, with_ancestors

COCO_TAUS = np.linspace(0.5, 0.95, 10).tolist()  # unrounded, as pycocotools has them
_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


class Verdicts(NamedTuple):
    """For each detection: whether it counts (is not ignored), is a true positive, and its IoU."""

    counts: np.ndarray
    correct: np.ndarray
    iou: np.ndarray


class CocoEvaluation:
    """On Open Images, boxes are copied to their ancestors and unverified detections left out."""

    def __init__(
        self, found: Aligned, taus: Sequence[float] | None = None, limit: int = 100
    ) -> None:
        """With `taus`, only match: at those, for all sizes, and `limit` per image and class."""
        self.gt = gt = with_ancestors(found.gt) if found.gt.parents else found.gt
        self._count = len(found)
        self._rows = np.flatnonzero(is_verified(found.gt, found.image, found.label))
        # Ties between scores go by image id, so the numbers we give must sort as the ids do.
        self.image_rank = np.argsort(np.argsort(gt.images.id))
        table = np.zeros((len(found), 7))
        table[:, 0], table[:, 1:5] = self.image_rank[found.image], to_xywh(found.mean)
        table[:, 5], table[:, 6] = found.score, found.label
        truth = COCO(_annotations(gt, self.image_rank), verbose=False)
        with contextlib.redirect_stdout(io.StringIO()):  # it prints whatever `verbose` says
            results = truth.loadRes(table if len(self._rows) == len(found) else table[self._rows])
        self._coco = COCOeval(truth, results, "bbox", print_function=lambda line: None)
        if taus is not None:
            params = self._coco.params
            params.iouThrs, params.maxDets = np.array(taus), [limit]
            params.areaRng, params.areaRngLbl = params.areaRng[:1], params.areaRngLbl[:1]
        self._coco.evaluate()
        self._coco.accumulate()

    def summary(self) -> dict[str, float | None]:
        """COCO's twelve numbers. None stands for no objects of that size, or unknown sizes."""
        self._coco.summarize()
        unsized = self.gt.verified is not None and not self.gt.images.width[self.gt.image].all()
        return {
            name: None if value < 0 or (unsized and name[-1] in "sml") else float(value)
            for name, value in zip(_NAMES, self._coco.stats, strict=True)
        }

    def per_class(self) -> np.ndarray:
        """(K,) AP, or NaN without objects."""
        precision = self._coco.eval["precision"][..., 0, -1].mean((0, 1))
        return np.where(precision < 0, np.nan, precision)

    def best_f1_scores(self) -> np.ndarray:
        """(K,) the score at the first recall of greatest F1, or -1 without objects."""
        precision, scores = (
            self._coco.eval[k][..., 0, -1].mean(0) for k in ("precision", "scores")
        )
        recall = self._coco.params.recThrs[:, None]
        f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-300)
        return scores[f1.argmax(0), np.arange(scores.shape[1])]

    def verdicts(self, tau: float) -> Verdicts:
        table = self._coco.per_instance(tau)[0]
        rows = self._rows[table["dt_id"] - 1]
        counts, correct = np.zeros((2, self._count), bool)
        iou = np.zeros(self._count)
        counts[rows] = ~table["ignore"]
        correct[rows] = ~table["ignore"] & (table["gt_id"] >= 0)
        iou[rows] = np.where(correct[rows], table["iou"], 0)
        return Verdicts(counts, correct, iou)

    @property
    def objects(self) -> np.ndarray:
        """(K,) how many objects each class has."""
        return np.bincount(self.gt.label[~self.gt.crowd], minlength=len(self.gt.classes))


def _annotations(gt: GroundTruth, image_rank: np.ndarray) -> dict[str, list]:
    columns = (image_rank[gt.image], gt.label, to_xywh(gt.box), gt.area, gt.crowd.astype(int))
    rows = enumerate(zip(*(column.tolist() for column in columns), strict=True), 1)
    return {
        "images": [{"id": index} for index in range(len(gt.images))],
        "categories": [{"id": label} for label in range(len(gt.classes))],
        "annotations": [
            {
                "id": i,
                "image_id": image,
                "category_id": k,
                "bbox": box,
                "area": area,
                "iscrowd": crowd,
            }
            for i, (image, k, box, area, crowd) in rows
        ],
    }
