"""COCO's average precision, computed by ultrafast-pycocotools.

On Open Images, boxes are copied to their ancestors and unverified detections are left out. On LVIS
they are left out too, with those beyond its cap, which gives the figures of its own evaluator.
"""

import contextlib
import io
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from ultrafast_pycocotools import COCO, COCOeval

from probdet.structures import AlignedDetections, GroundTruth
from probdet.structures.boxes import area, to_xywh
from probdet.structures.columns import positions
from probdet.structures.hierarchy import is_verified, with_ancestors, with_unboxed_regions
from probdet.threads import in_background

COCO_TAUS = np.linspace(0.5, 0.95, 10).tolist()  # unrounded, as pycocotools has them
LIMIT = 100  # detections of one class in one image

_RECALLS = np.linspace(0, 1, 101)
_ROWS_PER_BLOCK = 8192  # whose intermediate arrays stay in the processor's cache
_OBJECTS_PER_BATCH = 100_000  # the evaluator takes each as a dictionary, of about a kilobyte
_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


def is_crowded(gt: GroundTruth) -> bool:
    """Return whether some image has more objects of one class than COCO counts detections."""
    if gt.rules.detections_per_image:  # the dataset has a limit of its own
        return False
    objects = objects_to_find(gt)
    counts = np.unique(objects.image * len(gt.classes) + objects.label, return_counts=True)[1]
    return bool(counts.max(initial=0) > LIMIT)


def detection_limit(detections: AlignedDetections) -> int:
    """Return how many detections of a class count in an image: 100, or all on crowded data."""
    if cap := detections.gt.rules.detections_per_image:
        return cap
    return max(len(detections), LIMIT) if is_crowded(detections.gt) else LIMIT


def counts_for_ap(detections: AlignedDetections) -> np.ndarray:
    """Return a mask (N,) of the detections of verified classes, within the dataset's cap."""
    counted = is_verified(detections.gt, detections.image, detections.label)
    if cap := detections.gt.rules.detections_per_image:
        order = np.lexsort((-detections.score, detections.image))
        image = detections.image[order]
        rank = np.arange(len(order)) - np.searchsorted(image, image)
        counted[order[rank >= cap]] = False
        counted &= area(detections.mean) > 0  # as LVIS's evaluator has it
    return counted


class _Curves(NamedTuple):
    """COCO's results for K classes at its ten IoU thresholds. Classes without objects have -1.

    Attributes:
        precision, scores: (K, 10, 101) at each recall of `_RECALLS`.
        summary: (K, 12) each class's own value of the figures in `_NAMES`.
    """

    precision: np.ndarray
    scores: np.ndarray
    summary: np.ndarray


class CocoEvaluation:
    """COCO's figures, from the `limit` best detections of each class in each image.

    They are computed in the background, and the first method that is called waits for them.
    """

    def __init__(self, detections: AlignedDetections, limit: int) -> None:
        self.gt, self._limit = detections.gt, limit
        counted, objects = counts_for_ap(detections), objects_to_match(self.gt)
        # Classes do not affect each other, so a large dataset is taken a few at a time.
        sizes = np.bincount(objects.label, minlength=len(self.gt.classes))
        batch_of = (np.cumsum(sizes) - sizes) // _OBJECTS_PER_BATCH
        self._batches: list[Future[_Curves]] = []
        for batch in np.unique(batch_of) if len(batch_of) else [0]:
            wait(self._batches)
            members = batch_of == batch
            rows = np.flatnonzero(counted & members[detections.label])
            coco = _prepare(detections, rows, objects[members[objects.label]])
            coco.params.catIds = np.flatnonzero(members).tolist()
            coco.params.maxDets = [1, 10, limit]
            self._batches.append(in_background(partial(_run, coco)))

    @cached_property
    def _curves(self) -> _Curves:
        results = (batch.result() for batch in self._batches)
        return _Curves(*map(np.concatenate, zip(*results, strict=True)))

    def summary(self) -> dict[str, float | None]:
        """Return COCO's twelve numbers. None means no objects of a size, or unknown sizes.

        On LVIS, AR300 stands for AR100, and APr, APc and APf are the AP of its rare, common and
        frequent classes.
        """
        per_class = self.per_class()
        columns = (column[column >= 0] for column in self._curves.summary.T)
        values = [column.mean() if len(column) else -1 for column in columns]
        unsized = not (self.gt.rules.gives_image_sizes or self.gt.images.width[self.gt.image].all())
        figures = {
            name: None if value < 0 or (unsized and name[-1] in "sml") else float(value)
            for name, value in zip(_NAMES, values, strict=True)
        }
        if self.gt.rules.detections_per_image:
            figures[f"AR{self._limit}"] = figures.pop("AR100")
        if any(self.gt.frequency):
            for group in "rcf":
                members = per_class[(np.array(self.gt.frequency) == group) & ~np.isnan(per_class)]
                figures[f"AP{group}"] = float(members.mean()) if len(members) else None
        return figures

    def per_class(self) -> np.ndarray:
        """Return the (K,) AP of each class, or NaN without objects."""
        precision = self._curves.summary[:, 0]
        return np.where(precision < 0, np.nan, precision)

    def best_f1_scores(self) -> np.ndarray:
        """Return the (K,) scores at the first recall of greatest F1, or -1 without objects."""
        precision, scores = self._curves.precision.mean(1), self._curves.scores.mean(1)
        f1 = 2 * precision * _RECALLS / np.maximum(precision + _RECALLS, 1e-300)
        return scores[np.arange(len(scores)), f1.argmax(1)]


def coco_matches(
    detections: AlignedDetections,
    rows: np.ndarray,
    objects: GroundTruth,
    limit: int,
    taus: Sequence[float],
) -> Iterator[dict[str, np.ndarray]]:
    """Run COCO's matching, for objects of any size.

    Args:
        rows: the detections to match.
        objects: from `objects_to_match`.
        limit: how many detections of a class count in an image.
        taus: the IoU thresholds.

    Yields:
        For each threshold, columns for the detections that count: `dt_id`, which numbers `rows`
        from 1; `gt_id`, which is -1 for no object; `iou`; and `ignore`.
    """
    classes = len(objects.classes)
    detected = detections.image[rows] * classes + detections.label[rows]
    is_sought = positions(objects.image * classes + objects.label, detected) >= 0
    coco = _prepare(detections, rows, objects[is_sought])
    params = coco.params
    params.iouThrs, params.maxDets = np.array(taus), [limit]
    params.areaRng, params.areaRngLbl = params.areaRng[:1], params.areaRngLbl[:1]
    coco.evaluate()
    for tau in taus:
        yield coco.per_instance(tau)[0]


def _prepare(detections: AlignedDetections, rows: np.ndarray, objects: GroundTruth) -> COCOeval:
    """Return COCO's evaluator for these rows, not yet run."""
    rank = image_rank(detections.gt)
    table = np.empty((len(rows), 7))
    for start in range(0, len(rows), _ROWS_PER_BLOCK):
        block = rows[start : start + _ROWS_PER_BLOCK]
        image, boxes = rank[detections.image[block]], to_xywh(detections.mean.take(block, 0))
        columns = image, boxes, detections.score[block], detections.label[block]
        table[start : start + _ROWS_PER_BLOCK] = np.column_stack(columns)
    in_use = np.zeros(len(rank), bool)
    in_use[objects.image] = in_use[detections.image[rows]] = True
    truth = COCO(_annotations(objects, rank, rank[in_use]), verbose=False)
    with contextlib.redirect_stdout(io.StringIO()):  # it prints whatever `verbose` says
        results = truth.loadRes(table)
    return COCOeval(truth, results, "bbox", print_function=lambda line: None)


def _run(coco: COCOeval) -> _Curves:
    """Return only what is read later, so that the evaluator's copy of the detections is freed."""
    coco.evaluate()
    coco.accumulate()
    # The axes are IoU threshold, recall (not in `recall`), class, size range and limit.
    precision, scores = (coco.eval[name][..., -1] for name in ("precision", "scores"))
    ap, ar = precision.mean(1), coco.eval["recall"].mean(0)
    summary = np.column_stack(
        [ap[..., 0].mean(0), *ap[[0, 5], :, 0], ap[..., 1:].mean(0), ar[:, 0], ar[:, 1:, -1]]
    )
    precision, scores = (each[..., 0].transpose(2, 0, 1).copy() for each in (precision, scores))
    return _Curves(precision, scores, summary)


def image_rank(gt: GroundTruth) -> np.ndarray:
    """Return (I,) numbers that sort as the image ids do, by which COCO breaks ties of scores."""
    return np.argsort(np.argsort(gt.images.id))


def objects_to_match(gt: GroundTruth) -> GroundTruth:
    """Return what detections may be matched to: objects, also as their ancestors, and regions."""
    return with_unboxed_regions(with_ancestors(gt))


def objects_to_find(gt: GroundTruth) -> GroundTruth:
    """Return the objects that recall is a share of: no crowds, and copies for ancestor classes."""
    return with_ancestors(gt[~gt.crowd])


def _annotations(gt: GroundTruth, rank: np.ndarray, image_ids: np.ndarray) -> dict[str, list]:
    columns = rank[gt.image], gt.label, to_xywh(gt.box), gt.area, gt.crowd.astype(int)
    rows = enumerate(zip(*(column.tolist() for column in columns), strict=True), 1)
    return {
        "images": [{"id": index} for index in image_ids.tolist()],
        "categories": [{"id": label} for label in range(len(gt.classes))],
        "annotations": [
            {"id": n, "image_id": i, "category_id": k, "bbox": box, "area": area, "iscrowd": crowd}
            for n, (i, k, box, area, crowd) in rows
        ],
    }
