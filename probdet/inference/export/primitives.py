"""The few steps of calibration that a graph must do in another way than NumPy and SciPy do.

Importing this module registers them. Each is documented where NumPy's version is defined.
Shapes: N detections, P pairs.
"""

# A `GraphArray` stands in for an `ndarray` without being its subclass.
# mypy: disable-error-code="misc"

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from probdet.calibration import primitives
from probdet.calibration.certification.rule import rank_in_image
from probdet.distributions import arrays
from probdet.inference.export.tracing import GraphArray


class GraphIds(GraphArray):
    """(N,) indices that stand for `ids`, which a graph cannot hold if they are strings."""

    def __init__(self, indices: GraphArray, ids: np.ndarray) -> None:
        super().__init__(indices.graph, indices.name, indices.example)
        self.ids = ids


@primitives.positions.register(GraphIds)
def _positions(values: Any, keys: np.ndarray) -> Any:
    table = np.append(primitives.positions(values.ids, keys), -1)
    known = (values >= 0) & (values < len(values.ids))
    return arrays.look_up(table, np.where(known, values, -1))


@primitives.nearby_pairs.register(GraphArray)
def _nearby_pairs(boxes: Any, group: Any, others: Any, other_group: Any) -> Iterator[Any]:
    paired = group[:, None] == other_group
    for axis in (0, 1):
        paired &= boxes[:, axis, None] <= others[:, axis + 2]
        paired &= boxes[:, axis + 2, None] >= others[:, axis]
    ours, theirs = paired.apply("NonZero", np.zeros((2, 0), np.int64))
    yield ours, theirs


@primitives.reduce_pairs.register(GraphArray)
def _reduce_pairs(totals: Any, ours: Any, values: Any, ufunc: Any) -> None:
    ufunc.at(totals, ours, values)


@rank_in_image.register(GraphArray)
def _rank_in_image(image: Any, priorities: Any) -> Any:
    row, ours = image.graph.arange(image.run_time_shape()[0]), priorities[:, None]
    ahead = (priorities > ours) | ((priorities == ours) & (row < row[:, None]))
    return (ahead & (image == image[:, None])).sum(1)


@arrays.refine.register
def _refine(
    first: GraphArray, *others: Any, given: Sequence[Any], step: Callable[..., Any], limit: int
) -> Any:
    def body(_: Any, *state: Any) -> tuple[Any, Any]:
        state, done = step(*state, *given)
        return state, done.all()

    return first.graph.loop(body, [first, *others], limit)[0]
