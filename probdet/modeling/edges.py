"""What the Gaussian head reads in RetinaNet and Faster R-CNN.

A regression tower keeps little but the box, so the head also looks at the feature maps where the
box's four edges lie. Shapes: B images, R boxes, C channels.
"""

import torch
from detectron2.layers import shapes_to_tensor
from torch import Tensor
from torch.nn.functional import grid_sample, pad

CONTEXT = 6


def head_features(tower: Tensor, edges: Tensor, deltas: Tensor, reference: Tensor) -> Tensor:
    """Join what the heads read of R boxes.

    Args:
        tower: (R, any) the features from which the detector predicted the boxes.
        edges: (R, 4C) the feature maps at the boxes' edges.
        deltas: (R, 4) the predicted deltas.
        reference: (R, 4) corners of the anchors or proposals.

    Returns:
        The learned features, then `CONTEXT` channels: the deltas and the reference's log size.
    """
    size = (reference[:, 2:] - reference[:, :2]).clamp(min=1)
    return torch.cat([tower.float(), edges.float(), deltas.detach().tanh(), (size / 64).log()], 1)


def sampled_edges(
    pyramid: list[Tensor], strides: list[int], image: Tensor, cell: Tensor, boxes: Tensor
) -> Tensor:
    """Read the feature maps at the midpoints of each box's left, top, right and bottom edges.

    Args:
        pyramid: the (B, C, H, W) maps of each level.
        strides: each level's stride in pixels.
        image: (R,) each box's image.
        cell: (R,) each box's cell, counted through all levels, which gives the level to read.
        boxes: (R, 4) corners in pixels of the network's input.

    Returns:
        (R, 4C) features.
    """
    # All levels of all images as one tall map, so that a single call serves every box.
    widest = max(maps.shape[3] for maps in pyramid)
    stacked = torch.cat([pad(maps, (0, widest - maps.shape[3])) for maps in pyramid], 2)
    tall = stacked.float().transpose(0, 1).flatten(1, 2)[None]

    shapes = shapes_to_tensor([side for maps in pyramid for side in maps.shape[2:]], boxes.device)
    heights, widths = shapes.view(-1, 2).unbind(1)
    level = (cell[:, None] >= (heights * widths).cumsum(0)).sum(1)
    top = (heights.cumsum(0) - heights)[level] + stacked.shape[2] * image
    corners = boxes.detach().nan_to_num() / boxes.new_tensor(strides)[level][:, None]
    x1, y1, x2, y2 = corners.unbind(1)
    x = torch.stack([x1, (x1 + x2) / 2, x2, (x1 + x2) / 2], 1).clamp(min=0.5)
    y = torch.stack([(y1 + y2) / 2, y1, (y1 + y2) / 2, y2], 1).clamp(min=0.5)
    x = torch.minimum(x, widths[level][:, None] - 0.5)
    y = torch.minimum(y, heights[level][:, None] - 0.5) + top[:, None]
    grid = torch.stack([x / widest, y / tall.shape[2]], 2) * 2 - 1
    sampled = grid_sample(tall, grid[None], padding_mode="border", align_corners=False)
    return sampled[0].permute(1, 2, 0).flatten(1)


def pooled_edges(pooled: Tensor) -> Tensor:
    """Return (R, 4C) means of the outer columns and rows of (R, C, S, S) pooled features."""
    side = pooled.shape[-1]
    masks = pooled.new_zeros(4, side, side)
    masks[0, :, 0] = masks[1, 0] = masks[2, :, -1] = masks[3, -1] = 1 / side
    # One product: slicing would fill four tensors of the whole size in the backward pass.
    # The sizes are spelt out because ONNX cannot infer one when there are no boxes.
    means = pooled.reshape(-1, pooled.shape[1], side * side) @ masks.flatten(1).T
    return means.flatten(1)
