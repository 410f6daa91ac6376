"""What it takes to run one implementation on NumPy arrays, torch tensors and ONNX graphs.

Formulas that an exported graph holds are traced from their NumPy code. So they make new arrays with
`like=`, never write through a view, and branch or loop on values only by the functions here.
`probdet.inference.export` registers the graph's version of those that dispatch on type.
"""

import sys
from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import Any

import numpy as np

Array = Any  # numpy.ndarray or torch.Tensor; naming the latter would import torch


def namespace(*arrays: Array) -> Any:
    """`torch` if any argument is a tensor, else `numpy`."""
    torch = sys.modules.get("torch")
    return torch if torch and any(isinstance(a, torch.Tensor) for a in arrays) else np


def in_float64(*arrays: Array) -> list[Array]:
    """All of one kind: tensors, on one device and keeping their gradients, if any is a tensor."""
    xp = namespace(*arrays)
    if xp is np:
        return [np.asarray(array, np.float64) for array in arrays]
    device = next(array.device for array in arrays if xp.is_tensor(array))
    return [xp.as_tensor(array, dtype=xp.float64, device=device) for array in arrays]


def constant(values: Any, like: Array) -> Array:
    """`values` with the kind, type and device of `like`."""
    return namespace(like).asarray(values, dtype=like.dtype, device=like.device)


def detach(array: Array) -> Array:
    return array if namespace(array) is np else array.detach()


def diagonal(matrix: Array) -> Array:
    """(..., D, D) -> (..., D)."""
    return matrix.diagonal(0, -2, -1)


def look_up(table: np.ndarray, index: Array) -> Array:
    """Return `table[index]`, which NumPy would not hand over to a graph's `index`."""
    return np.asarray(table, like=index)[index]


def known_true(condition: Array) -> bool:
    """Return whether a shortcut may be taken. A graph cannot tell, and takes the long way."""
    return isinstance(condition, np.bool_) and bool(condition)


def row_blocks(count: int, size: int) -> list[slice]:
    """Split `count` rows into blocks of `size`. A graph's rows count as 0, and stay whole."""
    if count <= size:
        return [slice(None)]
    return [slice(start, start + size) for start in range(0, count, size)]


@singledispatch
def refine(*state: Array, given: Sequence[Array], step: Callable[..., Any], limit: int) -> Array:
    """Repeat `state, done = step(*state, *given)` until all is done, `limit` times at most.

    The last axis of every array lists separate problems, and those that are done may be dropped.

    Returns:
        The (N,) first array of the state.
    """
    result, problems = state[0].copy(), np.arange(len(state[0]))
    for _ in range(limit):
        state, done = step(*state, *given)
        result[problems] = state[0]
        if not len(left := np.flatnonzero(~done)):
            break
        if 3 * len(left) < 2 * len(done):
            problems, state = problems[left], tuple(array[left] for array in state)
            given = [array.take(left, -1) for array in given]
    return result
