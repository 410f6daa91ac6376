"""What it takes to run one implementation on NumPy arrays and on torch tensors."""

import sys
from typing import Any

import numpy as np

Array = Any  # numpy.ndarray or torch.Tensor; naming the latter would import torch


def namespace(*arrays: Array) -> Any:
    """`torch` if any argument is a tensor, else `numpy`."""
    torch = sys.modules.get("torch")
    return torch if torch and any(isinstance(a, torch.Tensor) for a in arrays) else np


def cast(array: Array, dtype: Any) -> Array:
    """The array as `dtype`, keeping its gradient."""
    return np.asarray(array, dtype) if namespace(array) is np else array.to(dtype)


def constant(values: Any, like: Array) -> Array:
    """`values` with the kind, type and device of `like`."""
    return namespace(like).asarray(values, dtype=like.dtype, device=like.device)


def detach(array: Array) -> Array:
    return array if namespace(array) is np else array.detach()


def diagonal(matrix: Array) -> Array:
    """(..., D, D) -> (..., D)."""
    return matrix.diagonal(0, -2, -1)
