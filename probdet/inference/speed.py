"""Changes that make a trained model faster and leave its results as they were."""

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights


def optimise(model: nn.Module) -> None:
    """Prepare `model` for inference, in place. It can no longer be trained or saved."""
    model.eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, Conv2d) and isinstance(layer.norm, FrozenBatchNorm2d | nn.BatchNorm2d):
            _fold_norm(layer)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _fold_norm(conv: Conv2d) -> None:
    norm, conv.norm = conv.norm, None
    conv.weight, conv.bias = fuse_conv_bn_weights(
        conv.weight,
        conv.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
