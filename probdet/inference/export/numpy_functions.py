"""NumPy's functions in ONNX operators, as far as probdet's formulas use them.

Importing this module enters them in `TRANSLATIONS`. Each takes the arguments of its original.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, combinations
from typing import Any

import numpy as np

from probdet.inference.export.tracing import TRANSLATIONS, Graph, GraphArray

_UFUNCS = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.power: "Pow",
    np.remainder: "Mod",
    np.matmul: "MatMul",
    np.negative: "Neg",
    np.absolute: "Abs",
    np.sqrt: "Sqrt",
    np.exp: "Exp",
    np.log: "Log",
    np.tanh: "Tanh",
    np.maximum: "Max",
    np.minimum: "Min",
    np.equal: "Equal",
    np.less: "Less",
    np.less_equal: "LessOrEqual",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
    np.bitwise_and: "And",
    np.bitwise_or: "Or",
    np.invert: "Not",
}
_JACOBI_SWEEPS = 8  # a 4 x 4 matrix is diagonal to double precision after about 5


def _translates(*functions: Any) -> Callable[[Any], Any]:
    def register(translation: Any) -> Any:
        TRANSLATIONS.update(dict.fromkeys(functions, translation))
        return translation

    return register


def _graph_of(values: Sequence[Any]) -> Graph:
    return next(value.graph for value in values if isinstance(value, GraphArray))


def _examples(values: Sequence[Any]) -> list[Any]:
    """Return the examples of `values`. Python's numbers stay, since they adapt to any type."""
    examples = [getattr(value, "example", value) for value in values]
    return [np.array(value) if isinstance(value, list) else value for value in examples]


def _ufunc(ufunc: np.ufunc, *operands: Any, dtype: Any = None) -> GraphArray:
    graph, examples = _graph_of(operands), _examples(operands)
    with np.errstate(all="ignore"):
        example = ufunc(*examples, dtype=dtype)
    common = np.result_type(*examples) if example.dtype == bool else example.dtype
    return graph.node(_UFUNCS[ufunc], [graph.array(value, common) for value in operands], example)


def _reduce(
    operator: str, x: GraphArray, axis: Any = None, dtype: Any = None, keepdims: bool = False
) -> GraphArray:
    x = x.astype(dtype or (np.int64 if x.dtype == bool else x.dtype))
    axes = range(x.ndim) if axis is None else np.atleast_1d(axis) % x.ndim
    example = x.example.sum(axis, x.dtype, keepdims=True)
    example = example if keepdims else example.squeeze(axis)
    return x.apply(operator, example, list(axes), keepdims=keepdims)


def _accumulate_at(reduction: str, x: GraphArray, rows: GraphArray, values: Any) -> None:
    values = x.graph.array(values, x.dtype)
    places = rows[(..., *[None] * (x.ndim - 1))].expand_to(values)
    x.name = x.apply("ScatterElements", x.example, places, values, reduction=reduction).name


TRANSLATIONS.update({ufunc: partial(_ufunc, ufunc) for ufunc in _UFUNCS})
TRANSLATIONS.update(
    {
        np.not_equal: lambda a, b: ~(a == b),  # noqa: SIM201
        np.square: lambda x: x * x,
        np.hypot: lambda a, b: np.sqrt(a * a + b * b),
        np.sum: partial(_reduce, "ReduceSum"),
        np.mean: partial(_reduce, "ReduceMean"),
        np.max: partial(_reduce, "ReduceMax"),
        np.min: partial(_reduce, "ReduceMin"),
        np.any: lambda x, axis=None: x.sum(axis) > 0,
        np.all: lambda x, axis=None: ~(~x).any(axis),
        (np.add, "at"): partial(_accumulate_at, "add"),
        (np.maximum, "at"): partial(_accumulate_at, "max"),
        (np.minimum, "at"): partial(_accumulate_at, "min"),
        (np.maximum, "accumulate"): lambda x: np.stack(list(accumulate(x, np.maximum))),
        np.zeros: lambda like, shape, dtype=float: _full(like, shape, 0, dtype),
        np.ones: lambda like, shape, dtype=float, **_: _full(like, shape, 1, dtype or float),
        np.full_like: lambda x, value, dtype=None: x.graph.array(value, dtype or x.dtype).expand_to(
            x
        ),
        np.zeros_like: lambda x, dtype=None: np.full_like(x, 0, dtype),
        np.ones_like: lambda x, dtype=None: np.full_like(x, 1, dtype),
        np.hstack: lambda arrays: np.concatenate(arrays, 1),
        np.diff: lambda x: x[..., 1:] - x[..., :-1],
    }
)


def _full(like: GraphArray, shape: Sequence[int], value: float, dtype: Any) -> GraphArray:
    """Return a constant array. A length of 0 in `shape` stands for the run-time one of `like`."""
    length = like.run_time_shape()[like.shape.index(0)]
    lengths = np.stack([given or length for given in shape])
    return like.graph.array(value, dtype).apply("Expand", np.zeros(shape, dtype), lengths)


@_translates(np.array, np.asarray)
def _array(like: GraphArray, values: Any, dtype: Any = None) -> GraphArray:
    if isinstance(values, list) and isinstance(values[0], GraphArray):
        values = np.stack(values)
    return like.graph.array(values, dtype)


@_translates(np.log1p)
def _log1p(x: GraphArray) -> Any:
    rounded = 1 + x
    return np.where(rounded == 1, x, np.log(rounded) * (x / (rounded - 1)))  # undoes the rounding


@_translates(np.ceil)
def _ceil(x: GraphArray) -> Any:
    whole = x.astype(np.int64).astype(x.dtype)  # ONNX Runtime's Ceil may lack double precision
    return whole + (x > whole)


@_translates(np.clip)
def _clip(x: Any, min: Any = None, max: Any = None) -> GraphArray:  # noqa: A002
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


@_translates(np.where)
def _where(condition: Any, a: Any, b: Any) -> GraphArray:
    graph, example = _graph_of([condition, a, b]), np.where(*_examples([condition, a, b]))
    choices = [graph.array(value, example.dtype) for value in (a, b)]
    return graph.node("Where", [condition, *choices], example)


@_translates(np.concatenate)
def _concatenate(arrays: Any, axis: int = 0, dtype: Any = None) -> GraphArray:
    arrays = list(arrays)
    graph, example = _graph_of(arrays), np.concatenate(_examples(arrays), axis, dtype=dtype)
    parts = [graph.array(part, example.dtype) for part in arrays]
    return graph.node("Concat", parts, example, axis=axis % example.ndim)


@_translates(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0) -> GraphArray:
    parts = [_graph_of(arrays).array(part) for part in arrays]
    before = (slice(None),) * (axis % (parts[0].ndim + 1))
    return _concatenate([part[(*before, None)] for part in parts], axis)


@_translates(np.tile)
def _tile(x: GraphArray, times: int) -> GraphArray:
    return _concatenate([x] * times, -1)


@_translates(np.diagonal)
def _diagonal(x: GraphArray, offset: int, axis1: int, axis2: int) -> GraphArray:
    assert (offset, axis1 % x.ndim, axis2 % x.ndim) == (0, x.ndim - 2, x.ndim - 1)
    return x.reshape(*x.shape[:-2], x.shape[-1] ** 2)[..., :: x.shape[-1] + 1]


@_translates(np.argmax)
def _argmax(x: GraphArray, axis: int) -> GraphArray:
    return x.apply("ArgMax", x.example.argmax(axis), axis=axis, keepdims=0)


@_translates(np.einsum)
def _einsum(equation: str, *operands: GraphArray) -> GraphArray:
    """Multiply and then sum, which more runtimes can do than Einsum, and sooner."""
    terms, result = equation.split("->")
    axes = list(dict.fromkeys(result + terms.replace(",", "")))
    product: Any = None
    for term, operand in zip(terms.split(","), operands, strict=True):
        ordered = operand.transpose(*(term.index(axis) for axis in axes if axis in term))
        factor = ordered[tuple(slice(None) if axis in term else None for axis in axes)]
        product = factor if product is None else product * factor
    return product.sum(tuple(range(len(result), len(axes))))


@_translates(np.take_along_axis)
def _take_along_axis(x: GraphArray, indices: GraphArray, axis: int) -> GraphArray:
    return x.apply("GatherElements", np.zeros(indices.shape, x.dtype), indices, axis=axis)


@_translates(np.put_along_axis)
def _put_along_axis(x: GraphArray, indices: GraphArray, values: GraphArray, axis: int) -> None:
    x.name = x.apply("ScatterElements", x.example, indices, values.astype(x.dtype), axis=axis).name


@_translates(np.unique)
def _unique(x: GraphArray, return_inverse: bool) -> tuple[GraphArray, GraphArray]:
    assert return_inverse
    values, _, inverse = x.graph.node_with_outputs("Unique", [x.astype(np.int64)], [x.example] * 3)
    return values, inverse


@_translates(np.bincount)
def _bincount(codes: GraphArray, weights: GraphArray) -> GraphArray:
    """Return a sum for each code. There are as many as rows, which is enough for dense codes."""
    sums = _full(codes, codes.shape, 0, float)
    _accumulate_at("add", sums, codes, weights)
    return sums


@_translates(np.interp)
def _interp(x: GraphArray, knots: Sequence[float], values: Sequence[float]) -> GraphArray:
    passed = ((x[..., None] - np.array(knots[:-1])) / np.diff(knots)).clip(0, 1)
    return values[0] + (passed * np.diff(values)).sum(-1)


@_translates(np.linalg.eigh)
def _eigh(matrices: GraphArray) -> tuple[GraphArray, GraphArray]:
    """Diagonalise symmetric (N, D, D) matrices by Jacobi's rotations. The order is not sorted."""
    identity = np.eye(matrices.shape[-1])

    def sweep(_: GraphArray, matrix: Any, axes: Any) -> tuple[Any, bool]:
        for p, q in combinations(range(len(identity)), 2):
            gap, entry = matrix[:, q, q] - matrix[:, p, p], 2 * matrix[:, p, q]
            tangent = np.where(gap < 0, -entry, entry) / (abs(gap) + np.hypot(gap, entry) + 1e-30)
            tangent = tangent[:, None, None]
            cosine, turn = 1 / np.hypot(tangent, 1), np.outer(identity[p], identity[q])
            plane = np.diag(identity[p] + identity[q])
            rotation = identity + (cosine - 1) * plane + cosine * tangent * (turn - turn.T)
            matrix, axes = rotation.mT @ matrix @ rotation, axes @ rotation
        return (matrix, axes), False

    start = matrices, np.zeros_like(matrices) + identity
    diagonalised, axes = matrices.graph.loop(sweep, start, _JACOBI_SWEEPS)
    return diagonalised.diagonal(0, 1, 2), axes
