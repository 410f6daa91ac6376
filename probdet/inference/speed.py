"""Changes that make a trained model faster and leave its results as they were."""

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ROIAlign
from detectron2.modeling import GeneralizedRCNN
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from probdet.inference.roi_align import GatheringROIAlign


def optimise(model: nn.Module) -> None:
    """Prepare `model` for inference, in place. It can no longer be trained or saved."""
    model.eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, Conv2d) and isinstance(layer.norm, FrozenBatchNorm2d | nn.BatchNorm2d):
            _fold_norm(layer)
    if isinstance(model, GeneralizedRCNN):
        poolers = model.roi_heads.box_pooler.level_poolers
        for level, pooler in enumerate(poolers):
            if isinstance(pooler, ROIAlign) and pooler.aligned:
                poolers[level] = GatheringROIAlign(pooler)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _fold_norm(conv: Conv2d) -> None:
    norm, conv.norm = conv.norm, None
    terms = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *terms)
