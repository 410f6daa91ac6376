"""What it takes to run one implementation on NumPy arrays and on torch tensors."""

import sys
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
