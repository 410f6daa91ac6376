"""Layers that predict faster on the CPU, and give the results of those that they replace.

A ResNet as Detectron2 runs it spends half its time on memory: each norm, sum and ReLU is a further
pass over a map, and often fills a new one. Here oneDNN does them all within the convolution. Each
layer runs as before in training, in export, in mixed precision and on a GPU.

Shapes: B images, C channels, H rows and W columns of a map.
"""

import math

import numpy as np
import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling import FPN, ResNet
from detectron2.modeling.backbone.resnet import BasicStem, BottleneckBlock
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, relu
from torch.nn.utils.fusion import fuse_conv_bn_weights

from probdet.modeling import winograd

# From this size on, glibc takes each allocation anew from the system, one 4 KB page at a time.
_LARGE_BYTES = 32 << 20
# Below this many multiplications, preparing oneDNN for a new shape takes longer than it saves.
_LARGE_PRODUCT = 50_000_000


def fuse_layers(model: nn.Module) -> None:
    """Make `model` predict faster, in place. It can no longer be trained or saved afterwards."""
    model.eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, Conv2d) and isinstance(layer.norm, FrozenBatchNorm2d | nn.BatchNorm2d):
            _fold_batch_norm(layer)
    # These blocks would add their result to a map that the backbone may also return.
    first_blocks = [
        stage[0] for part in model.modules() if isinstance(part, ResNet) for stage in part.stages
    ]
    excluded = [block for block in first_blocks if getattr(block, "shortcut", None) is None]
    for layer in model.modules():
        if type(layer) in _FUSED_CLASSES and layer not in excluded and _is_plain(layer):
            layer.__class__ = _FUSED_CLASSES[type(layer)]
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _fold_batch_norm(conv: Conv2d) -> None:
    norm, conv.norm = conv.norm, None
    terms = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *terms)


def _is_plain(layer: nn.Module) -> bool:
    """Return whether `convolve` can run the convolutions that the fused `layer` would give it."""
    if isinstance(layer, FPN):
        return layer._fuse_type == "sum" and all(map(_is_plain, layer.lateral_convs))
    return all(
        getattr(conv, "norm", None) is None
        and conv.padding_mode == "zeros"
        and not isinstance(conv.padding, str)
        for conv in layer.modules()
        if isinstance(conv, nn.Conv2d)
    )


def can_fuse(inputs: Tensor) -> bool:
    """Return whether `inputs` belong to a float32 prediction on a CPU that has oneDNN."""
    return (
        not (torch.jit.is_tracing() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and inputs.is_cpu
        and inputs.dtype == torch.float32
        and inputs.numel() > 0
        and torch.backends.mkldnn.is_available()
    )


def convolve(
    conv: nn.Conv2d, maps: Tensor, rectify: bool = False, add_to: Tensor | None = None
) -> Tensor:
    """Apply the weights of `conv`, a sum and a ReLU in one pass, where `can_fuse(maps)`.

    Args:
        conv: a convolution that pads with zeros. Its own norm and activation are not applied.
        maps: (B, C, H, W).
        rectify: whether to end with a ReLU.
        add_to: channels-last maps of the result's shape, which are overwritten with the sum.

    Returns:
        (B, C', H', W') channels-last maps.
    """
    maps = maps.contiguous(memory_format=torch.channels_last)
    is_final = isinstance(conv, _FusedPlainConv | _FusedConv)  # no training will change its weights
    if is_final and add_to is None and winograd.is_faster(conv, maps):
        return winograd.convolve(conv, maps, rectify)
    shape = (len(maps), conv.out_channels, *_output_size(conv, maps))
    if add_to is None and 4 * math.prod(shape) >= _LARGE_BYTES:
        add_to = _zero_maps(*shape)
    layer = conv.weight, conv.bias, conv.padding, conv.stride, conv.dilation, conv.groups
    activation = "relu" if rectify else "none"
    if add_to is None:
        return torch.ops.mkldnn._convolution_pointwise(maps, *layer, activation, [], "")
    return torch.ops.mkldnn._convolution_pointwise_.binary(
        add_to, maps, *layer, "add", 1.0, "relu" if rectify else None, [], ""
    )


def project(rows: Tensor, weight: Tensor, bias: Tensor | None, rectify: bool = False) -> Tensor:
    """Apply a linear layer to (..., C) `rows` with oneDNN, which beats MKL twofold on AMD."""
    activation = "relu" if rectify else "none"
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, activation, [], "")


def _output_size(conv: nn.Conv2d, maps: Tensor) -> list[int]:
    paddings = map(int, conv.padding)
    axes = zip(maps.shape[2:], paddings, conv.dilation, conv.kernel_size, conv.stride, strict=True)
    return [
        (length + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        for length, padding, dilation, kernel, stride in axes
    ]


def _zero_maps(images: int, channels: int, height: int, width: int) -> Tensor:
    """Return channels-last zeros. NumPy asks for huge pages, which come ten times as fast."""
    zeros = np.zeros((images, height, width, channels), np.float32)
    return torch.from_numpy(zeros).permute(0, 3, 1, 2)


class _FusedPlainConv(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        return convolve(self, maps) if can_fuse(maps) else super().forward(maps)


class _FusedConv(Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        rectify = self.activation is relu or isinstance(self.activation, nn.ReLU)
        if can_fuse(maps) and (rectify or self.activation is None):
            return convolve(self, maps, rectify)
        return super().forward(maps)


class _FusedLinear(nn.Linear):
    def forward(self, rows: Tensor) -> Tensor:
        if can_fuse(rows) and rows.numel() * self.out_features >= _LARGE_PRODUCT:
            return project(rows, self.weight, self.bias)
        return super().forward(rows)


class _FusedStem(BasicStem):
    def forward(self, images: Tensor) -> Tensor:
        if not can_fuse(images):
            return super().forward(images)
        return max_pool2d(convolve(self.conv1, images, rectify=True), 3, stride=2, padding=1)


class _FusedBottleneck(BottleneckBlock):
    """A block that adds its result to its shortcut in place, and so may overwrite its input."""

    def forward(self, maps: Tensor) -> Tensor:
        if not can_fuse(maps):
            return super().forward(maps)
        maps = maps.contiguous(memory_format=torch.channels_last)
        narrow = convolve(self.conv2, convolve(self.conv1, maps, rectify=True), rectify=True)
        shortcut = maps if self.shortcut is None else convolve(self.shortcut, maps)
        return convolve(self.conv3, narrow, rectify=True, add_to=shortcut)


class _FusedFPN(FPN):
    """A pyramid whose lateral convolutions add to the enlarged coarser level in place."""

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        if not can_fuse(images):
            return super().forward(images)
        stages, merged = self.bottom_up(images), None
        levels: list[Tensor] = []
        coarse_to_fine = self.in_features[::-1], self.lateral_convs, self.output_convs
        for name, lateral, output in zip(*coarse_to_fine, strict=True):
            top_down = None if merged is None else _doubled(merged)
            merged = convolve(lateral, stages[name], add_to=top_down)
            levels.insert(0, output(merged))
        if self.top_block is not None:
            by_name = dict(zip(self._out_features, levels, strict=False)) | stages
            levels += self.top_block(by_name[self.top_block.in_feature])
        return dict(zip(self._out_features, levels, strict=True))


def _doubled(maps: Tensor) -> Tensor:
    """Return (B, C, H, W) `maps` as channels-last (B, C, 2H, 2W), with each cell repeated."""
    images, channels, height, width = maps.shape
    doubled = _zero_maps(images, channels, 2 * height, 2 * width)
    doubled.view(images, channels, height, 2, width, 2).copy_(maps[:, :, :, None, :, None])
    return doubled


_FUSED_CLASSES: dict[type, type] = {
    nn.Conv2d: _FusedPlainConv,
    nn.Linear: _FusedLinear,
    Conv2d: _FusedConv,
    BasicStem: _FusedStem,
    BottleneckBlock: _FusedBottleneck,
    FPN: _FusedFPN,
}
