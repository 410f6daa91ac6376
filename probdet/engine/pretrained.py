"""Other projects' weights under our parameter names: timm's ResNets and the hub's DETR."""

import re

from detectron2.config import CfgNode
from torch import Tensor

from probdet.data.coco_classes import COCO_CLASSES

State = dict[str, Tensor]

_RESNET_RENAMES = (
    (r"^conv1\.", "stem.conv1."),
    (r"^bn1\.", "stem.conv1.norm."),
    (r"^layer(\d)\.", lambda match: f"res{int(match[1]) + 1}."),
    (r"\.bn(\d)\.", r".conv\1.norm."),
    (r"\.downsample\.0\.", ".shortcut."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
)
_DETR_BACKBONE = "model.backbone.conv_encoder.model."
_DETR_RENAMES = (
    (r"^model\.", ""),
    (r"^class_labels_classifier\.", "classifier."),
    (r"^bbox_predictor\.layers\.(\d)", lambda match: f"box_predictor.{3 * int(match[1])}"),
)
_COCO_LOGITS = 92  # one for each id from 0 to 90, used or not, and no-object


def is_timm_resnet(state: State) -> bool:
    return "conv1.weight" in state and "layer4.0.conv1.weight" in state


def is_hub_detr(state: State) -> bool:
    return _DETR_BACKBONE + "conv1.weight" in state


def has_coco_logits(state: State) -> bool:
    return len(state["class_labels_classifier.bias"]) == _COCO_LOGITS


def convert_resnet(state: State) -> State:
    """Named from the ResNet's own root, such as `res2.0.conv1.weight`."""
    return _renamed({k: v for k, v in state.items() if not k.startswith("fc.")}, _RESNET_RENAMES)


def convert_detr(state: State) -> State:
    inside = {k.removeprefix(_DETR_BACKBONE): v for k, v in state.items() if _DETR_BACKBONE in k}
    result = _renamed({k: v for k, v in state.items() if _DETR_BACKBONE not in k}, _DETR_RENAMES)
    for key in ("classifier.weight", "classifier.bias") if has_coco_logits(state) else ():
        result[key] = result[key][[*COCO_CLASSES.ids, -1]]
    return result | {f"backbone.{key}": value for key, value in convert_resnet(inside).items()}


def _renamed(state: State, rules: tuple) -> State:
    def rename(key: str) -> str:
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        return key

    return {rename(key): value for key, value in state.items()}


def adopt_conventions(cfg: CfgNode, state: State) -> None:
    """Set the input format and ResNet shape that converted weights were trained with."""
    cfg.INPUT.FORMAT = "RGB"
    cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
    resnet = cfg.MODEL.RESNETS
    blocks = sum(bool(re.search(r"res\d\.\d+\.conv1\.weight", key)) for key in state)
    bottleneck = any(key.endswith("res2.0.conv3.weight") for key in state)
    resnet.DEPTH = (3 if bottleneck else 2) * blocks + 2
    resnet.RES2_OUT_CHANNELS = 256 if bottleneck else 64
    resnet.STRIDE_IN_1X1 = False
