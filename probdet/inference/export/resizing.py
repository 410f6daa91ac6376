"""Pillow's bilinear resizing in a graph, equal to it in every pixel.

ONNX's Resize differs by a grey level here and there, which is enough to move boxes.
"""

from typing import Any

import numpy as np

from probdet.inference.export.tracing import GraphArray
from probdet.inference.sizes import FIXED_POINT_ONE, ResizeRule, pillow_taps, shrinks_height_first


def resize(image: GraphArray, rule: ResizeRule) -> GraphArray:
    """Return the (H, W, 3) uint8 `image` in the size that `rule` gives."""
    if not rule.shortest:
        return image
    height, width, _ = image.run_time_shape()
    new_height, new_width = rule.resized(height, width)
    height_first = shrinks_height_first(height, width, new_height)
    image = _resize_rows(image, np.where(height_first, new_height, height))
    image = _resize_rows(image.swapaxes(0, 1), new_width).swapaxes(0, 1)
    return _resize_rows(image, new_height)


def _resize_rows(image: GraphArray, count: Any) -> GraphArray:
    """Return `image` with `count` rows. It costs nothing if it has that many already."""
    needed = (image.run_time_shape()[0] != count).astype(np.int64)
    return image.graph.loop(lambda _, rows: ([_resampled(rows, count)], True), [image], needed)[0]


def _resampled(image: GraphArray, count: GraphArray) -> GraphArray:
    source_rows, weights = pillow_taps(image.run_time_shape()[0], count, image.graph.arange)

    # One tap at a time, so that a large photo is never held many times over.
    def add_tap(tap: GraphArray, total: GraphArray) -> tuple[list[GraphArray], bool]:
        pixels = image[source_rows[:, tap]].astype(np.int32)
        return [total + pixels * weights[:, tap, None, None]], False

    start = np.zeros_like(image[source_rows[:, 0]].astype(np.int32)) + FIXED_POINT_ONE // 2
    (total,) = image.graph.loop(add_tap, [start], weights.run_time_shape()[1])
    return total.apply("Div", total.example, np.int32(FIXED_POINT_ONE)).astype(np.uint8)
