"""Several images at once: the forms in which they come, and their grouping into batches."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from probdet.distributions.arrays import namespace
from probdet.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
_BATCHES_AHEAD = 4  # photos come in a few common shapes, so a batch needs several to choose from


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


def map_batches(
    function: Callable[[list[Item]], Sequence[Result]],
    items: Iterable[Item],
    shape_of: Callable[[Item], Hashable],
    batch_size: int,
) -> Iterator[Result]:
    """Call `function` on batches of items of one shape, holding only a few batches at a time.

    Returns:
        Each item's result, in the order of `items`.

    Example:
        >>> list(map_batches(lambda words: [len(words)] * len(words), ["a", "bc", "d"], len, 2))
        [2, 1, 2]
    """
    items, window_size = iter(items), 1 if batch_size == 1 else _BATCHES_AHEAD * batch_size
    while window := list(islice(items, window_size)):
        positions_by_shape = defaultdict(list)
        for position, item in enumerate(window):
            positions_by_shape[shape_of(item)].append(position)
        results: dict[int, Result] = {}
        for positions in positions_by_shape.values():
            for start in range(0, len(positions), batch_size):
                batch = positions[start : start + batch_size]
                results.update(zip(batch, function([window[i] for i in batch]), strict=True))
        yield from (results[position] for position in range(len(window)))
