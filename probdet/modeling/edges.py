"""What the Gaussian head reads in RetinaNet and Faster R-CNN.

A regression tower keeps little but the box, so the head also looks at the feature maps where the
box's four edges lie. Shapes: B images, R boxes, C channels.
"""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

CONTEXT = 6


def head_features(tower: Tensor, edges: Tensor, deltas: Tensor, reference: Tensor) -> Tensor:
    """The learned features, then `CONTEXT` channels: the deltas and the reference's log size."""
    size = (reference[:, 2:] - reference[:, :2]).clamp(min=1)
    return torch.cat([tower.float(), edges.float(), deltas.detach().tanh(), (size / 64).log()], 1)


def sampled_edges(maps: Tensor, image: Tensor, boxes: Tensor) -> Tensor:
    """(R, 4C) from maps (B, C, H, W), at the edges' midpoints. `boxes` are corners in cells."""
    x1, y1, x2, y2 = boxes.detach().nan_to_num().unbind(1)
    height, width = maps.shape[2:]
    x = torch.stack([x1, (x1 + x2) / 2, x2, (x1 + x2) / 2], 1)
    y = torch.stack([(y1 + y2) / 2, y1, (y1 + y2) / 2, y2], 1)
    # The batch as one tall map, so that a single call serves boxes of all images.
    tall = maps.float().transpose(0, 1).flatten(1, 2)[None]
    y = y.clamp(min=0.5).clamp(max=height - 0.5) + height * image[:, None]
    grid = torch.stack([x / width, y / tall.shape[2]], -1) * 2 - 1
    sampled = grid_sample(tall, grid[None], padding_mode="border", align_corners=False)
    return sampled[0].permute(1, 2, 0).flatten(1)


def pooled_edges(pooled: Tensor) -> Tensor:
    """(R, 4C) from (R, C, S, S): the mean of each outer column and row."""
    side = pooled.shape[-1]
    masks = pooled.new_zeros(4, side, side)
    masks[0, :, 0] = masks[1, 0] = masks[2, :, -1] = masks[3, -1] = 1 / side
    # One product: slicing would fill four tensors of the whole size in the backward pass.
    return (pooled.flatten(2) @ masks.flatten(1).T).flatten(1)
