"""Detectron2's own configs: which of their models and keys probdet runs, and which it refuses."""

import logging
from collections.abc import Iterable
from functools import cache, reduce
from operator import getitem

import torch
from detectron2.config import CfgNode
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from probdet.errors import InputError

logger = logging.getLogger(__name__)

# Each of these has the parameter names of the stock model, and so loads its weights.
GAUSSIAN_COUNTERPARTS = {"RetinaNet": "GaussianRetinaNet", "GeneralizedRCNN": "GaussianFasterRCNN"}

# The keys that Detectron2's main branch has and version 0.6 lacks, with their defaults.
MAIN_BRANCH_KEYS = {
    "DATALOADER.REPEAT_SQRT": True,
    "FLOAT32_PRECISION": "",
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER": 0.5,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES": 50,
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False,
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": False,
    "SOLVER.BASE_LR_END": 0.0,
    "SOLVER.NUM_DECAYS": 3,
    "SOLVER.RESCALE_INTERVAL": False,
}

USE_CALIBRATE = (
    "For another model, predict with Detectron2 and give its results to `probdet calibrate`, "
    "which adds uncertainty to any detector's boxes."
)

# Each is off by default. The text says why it cannot be switched on, and what to do instead.
UNSUPPORTED_KEYS = {
    "MODEL.KEYPOINT_ON": "probdet predicts no keypoints. Set it to False to keep the boxes.",
    "MODEL.LOAD_PROPOSALS": f"probdet reads no precomputed proposals. {USE_CALIBRATE}",
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": f"probdet's Faster R-CNN has a softmax. {USE_CALIBRATE}",
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": "probdet has no federated loss. Set it to False.",
    "TEST.AUG.ENABLED": "probdet has no test-time augmentation. Set it to False.",
    "TEST.PRECISE_BN.ENABLED": "probdet keeps batch norm's running statistics. Set it to False.",
    "TEST.EXPECTED_RESULTS": "probdet checks no results. Set it to [], and read report.json.",
    "VIS_PERIOD": "probdet draws nothing in training. Set it to 0, and use `probdet draw`.",
}


def refuse_unsupported_keys(cfg: CfgNode, keys: Iterable[str] = UNSUPPORTED_KEYS) -> None:
    """Raise if one of the dotted `keys` switches on a feature that probdet lacks."""
    for key in keys:
        if key in UNSUPPORTED_KEYS and (value := reduce(getitem, key.split("."), cfg)):
            raise InputError(f"{key} is {value!r}, but {UNSUPPORTED_KEYS[key]}")


def use_gaussian_counterpart(cfg: CfgNode) -> None:
    """Make a config of a stock RetinaNet, Faster R-CNN or Mask R-CNN describe probdet's model."""
    architecture = cfg.MODEL.META_ARCHITECTURE
    cfg.MODEL.META_ARCHITECTURE = GAUSSIAN_COUNTERPARTS.get(architecture, architecture)
    if cfg.MODEL.MASK_ON:
        logger.warning("MODEL.MASK_ON is switched off: probdet keeps the boxes, and has no masks.")
        cfg.MODEL.MASK_ON = False


def forbid_sgd(model: nn.Module) -> None:
    """Make a step of SGD on `model` an error, since its config asks for another optimiser.

    Detectron2's `build_optimizer` does not read SOLVER.OPTIMIZER, and would use SGD unnoticed.
    """
    _watch_optimizers()
    for parameter in model.parameters():
        vars(parameter)["forbids_sgd"] = True


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_forbidden_sgd)


def _refuse_forbidden_sgd(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not isinstance(optimizer, torch.optim.SGD):
        return
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    if hasattr(next(parameters, None), "forbids_sgd"):
        raise InputError(
            "SOLVER.OPTIMIZER is ADAMW, but this model is being trained with SGD. Use "
            "`probdet.engine.solver.build_clipping_optimizer`, or set SOLVER.OPTIMIZER to SGD."
        )
