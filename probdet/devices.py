"""Where networks run, and in which precision."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch

from probdet.errors import InputError, check_choice

logger = logging.getLogger(__name__)

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | None = None) -> str:
    """Return `name` if that device exists. Without a name, return a GPU if there is one."""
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


def usable_precision(precision: str, device: torch.device) -> str:
    """Return `precision`, or "fp32" with a warning if `device` would have to emulate it slowly.

    Args:
        precision: one of `PRECISIONS`.
    """
    check_choice("precision", precision, PRECISIONS)
    if precision == "fp32" or _has_instructions(precision, device):
        return precision
    logger.warning(
        "This %s has no %s instructions, so the network runs in float32 (fp32), which is faster.",
        "processor" if device.type == "cpu" else "GPU",
        precision,
    )
    return "fp32"


@contextmanager
def exact_float32() -> Iterator[None]:
    """Keep a GPU's convolutions from rounding float32 to the ten bits of TF32, as is their default.

    That rounding turns the last bits, in which batch sizes and devices differ, into whole pixels.
    """
    cudnn = torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # from PyTorch 2.9, which refuses a mix of the two switches
        owner, switch, exact = cudnn.conv, "fp32_precision", cast(object, "ieee")
    else:
        owner, switch, exact = cudnn, "allow_tf32", False
    before = getattr(owner, switch)
    setattr(owner, switch, exact)
    try:
        yield
    finally:
        setattr(owner, switch, before)


def _has_instructions(precision: str, device: torch.device) -> bool:
    if device.type == "cuda":
        return precision == "fp16" or torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu":
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    if precision == "fp16":
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # oneDNN also claims bfloat16 on the first AVX-512 processors, where it only emulates it.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated
