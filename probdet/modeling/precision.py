"""Boxes, covariances and losses stay in float32: in bfloat16, 640 px moves in steps of 4."""

import torch


def full_precision(like: torch.Tensor) -> torch.autocast:
    return torch.autocast(like.device.type, enabled=False)
