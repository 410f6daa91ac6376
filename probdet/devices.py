"""Where networks run."""

import torch

from probdet.errors import InputError


def choose_device(name: str | None = None) -> str:
    """The given device once it is seen to exist, or else a GPU if there is one."""
    if not name:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError):
        known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        raise InputError(
            f"PyTorch has no device {name!r} here; use {' or '.join(known)}."
        ) from None
    return name
