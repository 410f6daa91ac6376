"""The forms in which a `Predictor` takes images: alone or several together, and as tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from probdet.distributions.arrays import namespace
from probdet.errors import InputError

_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA


def is_batch(images: Any) -> bool:
    """Return whether `images` is a list or a tuple, or an array or a tensor with four axes."""
    is_list = isinstance(images, Sequence) and not isinstance(images, str | bytes)
    return is_list or getattr(images, "ndim", None) == 4


def from_tensor(image: Any) -> Any:
    """Return a PyTorch tensor as an array of pixels, and any other image as it is.

    Args:
        image: (C, H, W) as torchvision has it, (H, W, C) or (H, W). Floating-point values run from
            0 to 1.

    Returns:
        (H, W, C) or (H, W) integers.
    """
    torch = namespace(image)
    if torch is np:
        return image
    image = image.detach().cpu()
    if image.ndim == 3 and image.shape[0] in _CHANNELS:
        image = image.permute(1, 2, 0)
    if image.is_floating_point():
        levels = (image.float() * 255).round()
        if not ((levels >= 0) & (levels <= 255)).all():
            raise InputError(
                f"A floating-point image must run from 0 to 1, but this runs from {image.min():g} "
                f"to {image.max():g}. Give it before any normalisation, or as uint8."
            )
        image = levels.to(torch.uint8)
    return image.contiguous().numpy()
