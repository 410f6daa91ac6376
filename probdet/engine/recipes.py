"""Choosing a detector for a dataset, and fitting its image size, anchors and schedule to the data.

Every choice follows from the data and the kind of device, never from a clock, so runs repeat.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from probdet.data.images import with_measured_sizes
from probdet.engine.class_transfer import recognised_share
from probdet.engine.config import load_config
from probdet.engine.datasets import Dataset
from probdet.errors import InputError
from probdet.modeling.weights.loading import read_weights
from probdet.structures import GroundTruth
from probdet.structures.boxes import area

logger = logging.getLogger(__name__)

RECIPES = {
    "GaussianDETR": "auto/detr",
    "GaussianRetinaNet": "auto/retinanet",
    "GaussianFasterRCNN": "auto/faster_rcnn",
}

_RECOGNISED = 0.5  # the share of objects that DETR must find untrained to be worth adapting
_MAX_DETR_OBJECTS = 50  # in one image, which is half of its queries
_SAMPLED_IMAGES = 500
_ANCHORS_IN_STRIDES = (2.25, 3.0, 3.75)


def choose_recipe(dataset: Dataset, device: str) -> str:
    """Return the name of the packaged config that suits a dataset.

    Args:
        dataset: the training images.
        device: where to run the pretrained DETR, whose detections decide.
    """
    detr, retinanet = RECIPES["GaussianDETR"], RECIPES["GaussianRetinaNet"]
    gt = dataset.gt
    if np.quantile(np.bincount(gt.image[~gt.crowd]), 0.95) > _MAX_DETR_OBJECTS:
        logger.info("The images are too crowded for DETR, so a RetinaNet is trained.")
        return retinanet
    cfg = load_config(detr, ["MODEL.DEVICE", device])
    cfg.merge_from_list(fitted_settings(cfg, dataset, processes=1))
    try:
        weights = read_weights(cfg.MODEL.WEIGHTS)
    except InputError as error:
        logger.warning("No pretrained DETR is at hand, so a RetinaNet is trained. %s", error)
        return retinanet
    weights.configure(cfg)
    share = recognised_share(cfg, weights, dataset)
    logger.info(
        "A DETR that was trained on COCO finds %.0f%% of these objects, so %s.",
        100 * share,
        "it is adapted to them" if share >= _RECOGNISED else "a RetinaNet is trained instead",
    )
    return detr if share >= _RECOGNISED else retinanet


def fitted_settings(cfg: CfgNode, dataset: Dataset, processes: int) -> list[Any]:
    """Return the KEY VALUE pairs that fit one of `RECIPES` to a dataset.

    Args:
        cfg: the recipe, with the user's device, batch size and schedule if they gave any.
        dataset: the training images.
        processes: how many processes share each batch.
    """
    on_cpu, is_detr = cfg.MODEL.DEVICE == "cpu", cfg.MODEL.META_ARCHITECTURE == "GaussianDETR"
    objects = _sampled_objects(dataset)
    short_sides = np.minimum(objects.images.width, objects.images.height)[objects.image]
    sizes = np.sqrt(area(objects.box)) / short_sides
    if is_detr:
        side = _short_side(sizes, pixels=32, bounds=(480, 800))
        # One size keeps the encodings of each image to two: as it is, and flipped.
        settings: dict[str, Any] = {"INPUT.MIN_SIZE_TRAIN": (side,)}
    else:
        side = _short_side(sizes, pixels=20, bounds=(240, 640) if on_cpu else (480, 1024))
        settings = {"INPUT.MIN_SIZE_TRAIN": (side - side // 15, side, side + side // 15)}
        settings |= _pyramid(cfg, objects, largest=side * float(np.quantile(sizes, 0.98)))
    settings |= {"INPUT.MIN_SIZE_TEST": side, "INPUT.MAX_SIZE_TEST": 4 * side}
    settings["INPUT.MAX_SIZE_TRAIN"] = 4 * side

    # Each epoch is worth less as the data grows, so the images seen grow with its square root.
    count = len(dataset.gt.images)
    images_seen = (120 if is_detr else 280) * math.sqrt(count) * (1 if on_cpu else 4)
    batch = (4 if is_detr else 2) if on_cpu else 8
    batch = math.ceil(batch / processes) * processes
    settings["SOLVER.IMS_PER_BATCH"] = batch
    settings["SOLVER.MAX_ITER"] = 10 * math.ceil(max(images_seen, 3 * count) / batch / 10)
    if not on_cpu:
        settings["DATALOADER.NUM_WORKERS"] = 4
    return [word for pair in settings.items() for word in pair]


def schedule_settings(steps: int) -> Sequence[Any]:
    """Return the KEY VALUE pairs that follow from the number of steps."""
    warm_up, period = min(steps // 20, 500), max(math.ceil(steps / 4), 100)
    return "SOLVER.WARMUP_ITERS", warm_up, "SOLVER.CHECKPOINT_PERIOD", period


def _sampled_objects(dataset: Dataset) -> GroundTruth:
    """Return the usable objects, in pixels, of evenly spaced images that have any."""
    gt = dataset.gt[~dataset.gt.crowd & (area(dataset.gt.box) > 0)]
    rows = np.unique(gt.image)
    rows = rows[:: math.ceil(len(rows) / _SAMPLED_IMAGES)]
    gt = gt.on_images(np.isin(np.arange(len(gt.images)), rows))
    images = with_measured_sizes(gt.images, dataset.folder, np.ones(len(rows), bool))
    return gt.with_sizes(images.width, images.height)


def _short_side(sizes: np.ndarray, pixels: int, bounds: tuple[int, int]) -> int:
    """Return the side at which 95% of the `sizes`, in fractions of it, have about `pixels`."""
    return int(np.clip(16 * round(pixels / float(np.quantile(sizes, 0.05)) / 16), *bounds))


def _pyramid(cfg: CfgNode, objects: GroundTruth, largest: float) -> dict[str, Any]:
    """Return the levels and anchors for objects of up to `largest` pixels."""
    is_retinanet = cfg.MODEL.META_ARCHITECTURE == "GaussianRetinaNet"
    # Small objects need no res5, which has three quarters of the backbone's weights.
    stages = ["res3", "res4"] if largest <= 140 else ["res3", "res4", "res5"]
    settings: dict[str, Any] = {
        "MODEL.RESNETS.OUT_FEATURES": stages,
        "MODEL.FPN.IN_FEATURES": stages,
    }
    levels = list(range(3, len(stages) + 4))  # the pyramid adds one coarser level
    if "res5" not in stages:
        settings["MODEL.BACKBONE.NAME"] = "build_shallow_fpn_backbone"
    elif is_retinanet and largest > 280:
        settings["MODEL.BACKBONE.NAME"] = "build_retinanet_resnet_fpn_backbone"
        levels.append(7)
    names = [f"p{level}" for level in levels]
    if is_retinanet:
        settings["MODEL.RETINANET.IN_FEATURES"] = names
    else:
        settings |= {"MODEL.RPN.IN_FEATURES": names, "MODEL.ROI_HEADS.IN_FEATURES": names[:-1]}

    width, height = (objects.box[:, 2:] - objects.box[:, :2]).T
    low, median, high = np.quantile(height / width, [0.1, 0.5, 0.9]).round(2).clip(0.05).tolist()
    ratios = [low, median, high] if high > 2 * low else [median]
    settings["MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS"] = [ratios]
    settings["MODEL.ANCHOR_GENERATOR.SIZES"] = [
        [size * 2**level for size in _ANCHORS_IN_STRIDES] for level in levels
    ]
    return settings
