"""Pillow's bilinear resizing in a graph, equal to it in every pixel.

ONNX's Resize differs by a grey level here and there, which is enough to move boxes. Pillow
antialiases, weighs pixels in fixed point, and rounds to 8 bits after each of its two passes.
"""

from typing import Any

import numpy as np

from probdet.inference.export.tracing import GraphArray
from probdet.inference.sizes import ResizeRule

_ONE = 1 << 22  # in Pillow's fixed point
_VERY_TALL = 100  # times its width: Pillow shrinks the height of such an image first


def resize(image: GraphArray, rule: ResizeRule) -> GraphArray:
    """Return the (H, W, 3) uint8 `image` in the size that `rule` gives."""
    if not rule.shortest:
        return image
    height, width, _ = image.run_time_shape()
    new_height, new_width = rule.resized(height, width)
    height_first = (height > _VERY_TALL * width) & (new_height < height)
    image = _resize_rows(image, np.where(height_first, new_height, height))
    image = _resize_rows(image.swapaxes(0, 1), new_width).swapaxes(0, 1)
    return _resize_rows(image, new_height)


def _resize_rows(image: GraphArray, count: Any) -> GraphArray:
    """Return `image` with `count` rows. It costs nothing if it has that many already."""
    needed = (image.run_time_shape()[0] != count).astype(np.int64)
    return image.graph.loop(lambda _, rows: ([_resampled(rows, count)], True), [image], needed)[0]


def _resampled(image: GraphArray, count: GraphArray) -> GraphArray:
    source_rows, weights = _taps(image.run_time_shape()[0], count)

    # One tap at a time, so that a large photo is never held many times over.
    def add_tap(tap: GraphArray, total: GraphArray) -> tuple[list[GraphArray], bool]:
        pixels = image[source_rows[:, tap]].astype(np.int32)
        return [total + pixels * weights[:, tap, None, None]], False

    start = np.zeros_like(image[source_rows[:, 0]].astype(np.int32)) + _ONE // 2
    (total,) = image.graph.loop(add_tap, [start], weights.run_time_shape()[1])
    return total.apply("Div", total.example, np.int32(_ONE)).astype(np.uint8)


def _taps(length: GraphArray, count: GraphArray) -> tuple[Any, Any]:
    """Return the T source rows under each of `count` new rows, and their weights, (count, T)."""
    graph, scale = length.graph, length / count
    support = np.maximum(scale, 1)
    centre = (graph.arange(count)[:, None] + 0.5) * scale
    first = np.maximum((centre - support + 0.5).astype(np.int64), 0)
    end = np.minimum((centre + support + 0.5).astype(np.int64), length)
    rows = first + graph.arange((end - first).max())
    tent = (1 - abs((rows - centre + 0.5) * (1 / support))).clip(min=0) * (rows < end)
    weights = tent / tent.sum(1, keepdims=True)
    return np.minimum(rows, length - 1), (weights * _ONE + 0.5).astype(np.int32)
