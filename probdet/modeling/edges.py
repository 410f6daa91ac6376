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
    """The learned features, then `CONTEXT` channels: the deltas and the reference's log size."""
    size = (reference[:, 2:] - reference[:, :2]).clamp(min=1)
    return torch.cat([tower.float(), edges.float(), deltas.detach().tanh(), (size / 64).log()], 1)


def sampled_edges(
    pyramid: list[Tensor], strides: list[int], image: Tensor, cell: Tensor, boxes: Tensor
) -> Tensor:
    """(R, 4C) from maps (B, C, H, W), at the midpoints of the boxes' edges.

    Args:
        cell: (R,) counted through all levels; says which level a box is read from.
        boxes: (R, 4) corners in pixels of the network's input.
    """
    # All levels of all images as one tall map, so that a single call serves every box.
    wide = max(maps.shape[3] for maps in pyramid)
    stacked = torch.cat([pad(maps, (0, wide - maps.shape[3])) for maps in pyramid], 2)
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
    grid = torch.stack([x / wide, y / tall.shape[2]], 2) * 2 - 1
    sampled = grid_sample(tall, grid[None], padding_mode="border", align_corners=False)
    return sampled[0].permute(1, 2, 0).flatten(1)


def pooled_edges(pooled: Tensor) -> Tensor:
    """(R, 4C) from (R, C, S, S): the mean of each outer column and row."""
    side = pooled.shape[-1]
    masks = pooled.new_zeros(4, side, side)
    masks[0, :, 0] = masks[1, 0] = masks[2, :, -1] = masks[3, -1] = 1 / side
    # One product: slicing would fill four tensors of the whole size in the backward pass.
    return (pooled.flatten(2) @ masks.flatten(1).T).flatten(1)
