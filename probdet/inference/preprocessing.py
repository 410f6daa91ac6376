"""From RGB pixels to a network's input."""

import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image
from torch.nn.functional import interpolate

from probdet.inference.sizes import ResizeRule


def to_tensor(cfg: CfgNode, pixels: np.ndarray) -> torch.Tensor:
    """Return (H, W, 3) RGB `pixels` as (3, H, W) in the model's channel order, channels last."""
    ordered = pixels[..., ::-1] if cfg.INPUT.FORMAT == "BGR" else pixels
    return torch.from_numpy(ordered.copy()).permute(2, 0, 1)


def network_input(cfg: CfgNode, pixels: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return (H, W, 3) uint8 RGB `pixels` as the model's resized (3, H', W') input."""
    height, width = map(int, ResizeRule.of(cfg).resized(*pixels.shape[:2]))
    if device.type == "cuda":  # where Pillow would take nearly as long as the network
        return _resized_as_by_pillow(to_tensor(cfg, pixels).to(device), height, width)
    resized = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
    return to_tensor(cfg, np.asarray(resized))


def _resized_as_by_pillow(image: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Resize across and then down, rounding twice. Rounding once moves boxes up to a pixel."""
    batch = image[None].float()
    for size in ((image.shape[1], width), (height, width)):
        batch = (interpolate(batch, size, mode="bilinear", antialias=True) + 0.5).floor()
    return batch[0]
