"""Putting weights into a model, whichever project saved them."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, build_model

from probdet.data import Classes, Images
from probdet.data.coco_classes import COCO_CLASSES
from probdet.devices import choose_device
from probdet.engine import pretrained
from probdet.engine.checkpoint import Checkpoint, built_in_models
from probdet.engine.config import set_class_count
from probdet.engine.config_files import value_of
from probdet.engine.pretrained import State
from probdet.engine.weight_files import read_weight_file
from probdet.errors import InputError, check_choice, first_few
from probdet.modeling import GaussianDetector

logger = logging.getLogger(__name__)

_STATISTICS = ("running_mean", "running_var")
_CONVENTIONS = (
    "INPUT.FORMAT",
    "MODEL.PIXEL_MEAN",
    "MODEL.PIXEL_STD",
    "MODEL.RESNETS.DEPTH",
    "MODEL.RESNETS.RES2_OUT_CHANNELS",
    "MODEL.RESNETS.STRIDE_IN_1X1",
)


@dataclass(frozen=True)
class Weights:
    """Named tensors, and what is known about them.

    Attributes:
        classes: those that the weights predict, if the file says so.
        naming: "exact", "suffix" for a backbone named from its own root, or "caffe2".
        converted: they come from timm or transformers, whose inputs are normalised RGB.
        fitted_on, origin, calibration: from a probdet checkpoint; `origin` is its config.
    """

    state: State
    source: str
    classes: Classes | None = None
    naming: str = "exact"
    converted: bool = False
    fitted_on: Images | None = None
    origin: CfgNode | None = None
    calibration: dict[str, Any] | None = None

    def configure(self, cfg: CfgNode) -> None:
        """Make `cfg` feed these weights the way that they were trained."""
        if self.converted:
            pretrained.adopt_conventions(cfg, self.state)
        for key in _CONVENTIONS if self.origin else ():
            cfg.merge_from_list([key, value_of(self.origin, key)])

    def load_into(self, model: GaussianDetector, may_lack: tuple[str, ...] = ()) -> None:
        """Load the whole model. Only parameters whose names start with `may_lack` may be absent."""
        wanted, state = model.state_dict(), self.state
        if self.naming != "exact":
            logging.getLogger(align_and_update_state_dicts.__module__).setLevel(logging.WARNING)
            state = align_and_update_state_dicts(wanted, dict(state), self.naming == "caffe2")
        fitting = {k: v for k, v in state.items() if k in wanted and v.shape == wanted[k].shape}
        # Frozen batch norm fills in the statistics that Caffe2's affine layers lack.
        optional = ("num_batches_tracked", *(_STATISTICS if self.naming == "caffe2" else ()))
        lacking = [key for key in wanted if key not in fitting and not key.endswith(optional)]
        if needed := [key for key in lacking if not key.startswith(may_lack)]:
            raise InputError(
                f"{self.source or 'MODEL.WEIGHTS is empty, so it'} lacks {len(needed)} weights of "
                f"this model, or has them in another shape: {first_few(needed, 3)}. Give the "
                "weights of a trained model with this architecture and class count."
            )
        if self.state and not fitting:
            raise InputError(f"No weight in {self.source} fits this model; check MODEL.WEIGHTS.")
        if self.state and lacking:
            parts = sorted({".".join(key.split(".")[:2]) for key in lacking})
            logger.info("Not in %s, so starting fresh: %s", self.source, ", ".join(parts))
        model.load_state_dict(wanted | fitting)


def read_weights(source: str) -> Weights:
    """From a probdet model, a Detectron2 file, a timm ResNet or the hub's DETR."""
    if not source:
        return Weights({}, source)
    if Path(source).is_dir() or source in built_in_models():
        return weights_of(Checkpoint.load(source))
    contents = read_weight_file(source)
    if Checkpoint.is_in(contents):
        return weights_of(Checkpoint.from_contents(contents, source))
    stored = contents.get("model", contents.get("blobs", contents))
    if not isinstance(stored, dict):
        raise InputError(f"{source} holds no named weights.")
    state = {
        key.removeprefix("module."): torch.as_tensor(value)
        for key, value in stored.items()
        if isinstance(value, torch.Tensor | np.ndarray) and not key.endswith("_momentum")
    }
    if pretrained.is_hub_detr(state):
        classes = COCO_CLASSES if pretrained.has_coco_logits(state) else None
        return Weights(pretrained.convert_detr(state), source, classes, converted=True)
    if pretrained.is_timm_resnet(state):
        return Weights(pretrained.convert_resnet(state), source, naming="suffix", converted=True)
    if "conv1_w" in state:
        return Weights(state, source, naming="caffe2")
    return Weights(state, source, naming="suffix" if "stem.conv1.weight" in state else "exact")


def weights_of(checkpoint: Checkpoint) -> Weights:
    base = read_weights(checkpoint.base).state if checkpoint.base else {}
    return Weights(
        base | checkpoint.state,
        checkpoint.source,
        checkpoint.classes,
        fitted_on=checkpoint.metadata.fitted_on,
        origin=checkpoint.cfg,
        calibration=checkpoint.calibration,
    )


def build_detector(cfg: CfgNode, classes: Classes) -> GaussianDetector:
    known = [key for key, kind in META_ARCH_REGISTRY if issubclass(kind, GaussianDetector)]
    check_choice("MODEL.META_ARCHITECTURE", cfg.MODEL.META_ARCHITECTURE, known)
    cfg.MODEL.DEVICE = choose_device(cfg.MODEL.DEVICE)
    set_class_count(cfg, len(classes))
    return build_model(cfg)
