"""What the Gaussian head sees of a DETR query besides its state. Shapes: L layers, Q queries."""

import torch
from torch import Tensor
from torchvision.ops import box_iou

CHANNELS = 1


@torch.no_grad()
def query_context(boxes: Tensor, probs: Tensor) -> Tensor:
    return boxes[-1, :, :1]
