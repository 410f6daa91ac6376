"""From RGB pixels to a network's input."""

import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image
from torch.nn.functional import interpolate


def input_size(cfg: CfgNode, height: int, width: int) -> tuple[int, int]:
    """The (height, width) to resize to. Detectron2 rounds to the nearest, transformers down."""
    shortest, longest = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
    if not shortest:
        return height, width
    scale = min(shortest / min(height, width), longest / max(height, width))
    short, long = sorted((height * scale, width * scale))
    short, long = int(short + 0.5), int(long + (1e-6 if cfg.INPUT.SIZE_ROUNDING == "down" else 0.5))
    return (max(short, 1), long) if height <= width else (long, max(short, 1))


def to_tensor(cfg: CfgNode, pixels: np.ndarray) -> torch.Tensor:
    """(H, W, 3) RGB -> (3, H, W) in the model's channel order, laid out channels last."""
    ordered = pixels[..., ::-1] if cfg.INPUT.FORMAT == "BGR" else pixels
    return torch.from_numpy(ordered.copy()).permute(2, 0, 1)


def network_input(cfg: CfgNode, pixels: np.ndarray, device: torch.device) -> torch.Tensor:
    height, width = input_size(cfg, *pixels.shape[:2])
    if device.type == "cuda":  # where Pillow would take nearly as long as the network
        return _resized_as_by_pillow(to_tensor(cfg, pixels).to(device), height, width)
    resized = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
    return to_tensor(cfg, np.asarray(resized))


def _resized_as_by_pillow(image: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Across and then down, rounding after each. Rounding once would move boxes up to a pixel."""
    batch = image[None].float()
    for size in ((image.shape[1], width), (height, width)):
        batch = (interpolate(batch, size, mode="bilinear", antialias=True) + 0.5).floor()
    return batch[0]
