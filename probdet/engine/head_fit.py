"""Fitting only the Gaussian head, on a frozen detector that runs once on each image."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from probdet.data.columns import groups
from probdet.engine.datasets import Dataset
from probdet.errors import InputError
from probdet.evaluation.matching import MIN_IOU, nearest_objects
from probdet.gaussian import LOSSES
from probdet.inference.predictor import Predictor
from probdet.inference.streaming import prepared_images
from probdet.modeling import GaussianDetector
from probdet.modeling.candidates import CodedBoxes


class Observations(NamedTuple):
    """Detections, and the corners in pixels of the objects that they overlap most."""

    coded: CodedBoxes
    target: Tensor
    skipped: int


def observe(predictor: Predictor, datasets: list[Dataset], min_score: float) -> Observations:
    """Every confident detection on an object. One-to-one matches would hide the large errors."""
    parts, skipped = [], 0
    for dataset in datasets:
        gt, rows = dataset.gt, groups(dataset.gt.image, len(dataset.gt.images))
        mine = np.array_split(np.arange(len(rows)), comm.get_world_size())[comm.get_rank()]
        for index, image in zip(
            mine, prepared_images(predictor, dataset.source[mine]), strict=True
        ):
            if image is None:
                skipped += 1
                continue
            found = predictor.detect(image)[0]
            found = found[found.score >= min_score]
            objects = gt[rows[index]]
            if gt.relative:
                objects = objects.replace(box=objects.box * ((image.width, image.height) * 2))
            where = np.full(len(found), index)
            best, overlap = nearest_objects(objects, where, found.mean.cpu().numpy())
            hit = overlap > MIN_IOU
            parts.append((found.coded.to("cpu")[torch.from_numpy(hit)], objects.box[best[hit]]))
    shares = comm.all_gather((parts, skipped))
    parts = [part for share, _ in shares for part in share]
    if not sum(len(target) for _, target in parts):
        raise InputError(
            f"The detector found no object of {datasets[0].gt.source} with a score of {min_score}. "
            "Check MODEL.WEIGHTS, or lower PROBDET.HEAD_FIT.MIN_SCORE."
        )
    coded, targets = zip(*parts, strict=True)
    target = torch.from_numpy(np.concatenate(targets)).float()
    return Observations(CodedBoxes.concatenate(coded), target, sum(count for _, count in shares))


def fit_head(cfg: CfgNode, model: GaussianDetector, seen: Observations) -> Iterator[int]:
    """Minimise the loss in pixels, where it is evaluated. Yields after each step."""
    head, settings = model.gaussian_head, cfg.PROBDET.HEAD_FIT
    assert head is not None
    coded, target = seen.coded.to(model.device), seen.target.to(model.device)
    head.standardise(coded.features, settings.DAMPING)
    optimizer = torch.optim.AdamW(
        head.parameters(), settings.LR, weight_decay=settings.WEIGHT_DECAY
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.STEPS)
    torch.manual_seed(cfg.SEED)
    head.train()
    for step in range(settings.STEPS):
        rows = torch.randint(len(target), (settings.BATCH,))
        mean, covariance = model.gaussians(coded[rows])
        assert covariance is not None
        jitter = 1e-4 * torch.eye(4, device=model.device)  # float32 rounding may leave it singular
        factor = torch.linalg.cholesky(covariance.double() + jitter)
        loss = LOSSES[cfg.PROBDET.LOSS](mean.double(), factor, target[rows].double()).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 10.0, error_if_nonfinite=True)
        optimizer.step()
        schedule.step()
        get_event_storage().put_scalars(loss_gaussian=loss.item(), lr=schedule.get_last_lr()[0])
        yield step
    head.eval()
