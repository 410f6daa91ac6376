"""Fitting only the Gaussian head, on a frozen detector that runs once on each image."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor

from probdet.distributions import LOSSES
from probdet.engine.datasets import Dataset
from probdet.errors import InputError
from probdet.evaluation.matching.partitions import MIN_IOU, nearest_objects
from probdet.inference.predictor import Predictor
from probdet.inference.streaming import prepared_images, rows_of_this_process
from probdet.modeling import GaussianDetector
from probdet.modeling.candidates import Candidates, CodedBoxes, Rows
from probdet.optimizer import CosineAdamW
from probdet.structures import GroundTruth
from probdet.structures.boxes import share_inside
from probdet.structures.columns import rows_by_group
from probdet.structures.overlaps import best_overlaps

_MIN_STEPS = 200


@dataclass(frozen=True)
class Observations(Rows):
    """Detections, and the corners in pixels of the objects that they overlap most."""

    coded: CodedBoxes
    target: Tensor
    score: Tensor
    image: Tensor


def observe(
    predictor: Predictor, datasets: list[Dataset], min_score: float
) -> tuple[Observations, int]:
    """Every confident detection on an object, and the number of unreadable images.

    One-to-one matches would hide the large errors that the head must learn to expect.
    """
    parts, skipped = [], 0
    for dataset in datasets:
        gt, rows = dataset.gt, rows_by_group(dataset.gt.image, len(dataset.gt.images))
        mine = rows_of_this_process(len(rows))
        images = prepared_images(predictor, dataset.source[mine])
        for index, image in zip(mine, images, strict=True):
            if image is None:
                skipped += 1
                continue
            found, objects = predictor.detect(image)[0].to("cpu"), gt[rows[index]]
            if gt.relative:
                objects = objects.replace(box=objects.box * ((image.width, image.height) * 2))
            parts.append(_on_objects(found[found.score >= min_score], objects, index))
    shares = comm.all_gather((parts, skipped))
    parts = [part for share, _ in shares for part in share]
    if not sum(len(part.target) for part in parts):
        raise InputError(
            f"The detector found no object of {datasets[0].gt.source} with a score of {min_score}. "
            "Check MODEL.WEIGHTS, or lower PROBDET.HEAD_FIT.MIN_SCORE."
        )
    return Observations.concatenate(parts), sum(count for _, count in shares)


def _on_objects(found: Candidates, objects: GroundTruth, image: int) -> Observations:
    """Those that evaluation would score against an object. The head is the same for all classes."""
    where, boxes = np.full(len(found), image), found.mean.numpy()
    best, overlap = nearest_objects(objects, where, boxes)
    crowds = objects[objects.crowd]
    in_crowd = best_overlaps(boxes, where, crowds.box, crowds.image, share_inside)[1] >= 0.5
    hit = np.flatnonzero((overlap >= 0.5) | ((overlap > MIN_IOU) & ~in_crowd))
    target, found = torch.from_numpy(objects.box[best[hit]]).float(), found[torch.from_numpy(hit)]
    return Observations(found.coded, target, found.score, torch.from_numpy(where[hit]))


def fit_head(cfg: CfgNode, model: GaussianDetector, seen: Observations) -> Iterator[int]:
    """Minimise the loss in pixels, where it is evaluated. Yields after each step."""
    head, settings = model.gaussian_head, cfg.PROBDET.HEAD_FIT
    assert head is not None
    coded, target = seen.coded.to(model.device), seen.target.to(model.device)
    steps = max(settings.EPOCHS * len(target) // settings.BATCH, _MIN_STEPS)
    head.standardise(coded.features, settings.DAMPING)
    descent = CosineAdamW(
        head.parameters(), steps, settings.LR, settings.WEIGHT_DECAY, max_norm=10.0
    )
    torch.manual_seed(cfg.SEED)
    head.train()
    for step in range(steps):
        rows = torch.randint(len(target), (settings.BATCH,))
        mean, covariance = model.gaussians(coded[rows])
        assert covariance is not None
        jitter = 1e-4 * torch.eye(4, device=model.device)  # float32 rounding may leave it singular
        factor = torch.linalg.cholesky(covariance.double() + jitter)
        loss = LOSSES[cfg.PROBDET.LOSS](mean.double(), factor, target[rows].double()).mean()
        descent.step(loss)
        get_event_storage().put_scalars(loss_gaussian=loss.item(), lr=descent.rate)
        yield step
    head.eval()
