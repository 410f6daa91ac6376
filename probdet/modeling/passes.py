"""What a detector's own code hands to the parts that all detectors share. R boxes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from detectron2.layers import shapes_to_tensor
from torch import Tensor

from probdet.modeling.candidates import CodedBoxes


class Proposed(NamedTuple):
    """One image's raw candidates; references are in pixels of the network's input."""

    label: Tensor
    score: Tensor
    probs: Tensor
    coded: CodedBoxes


class Matched(NamedTuple):
    """The boxes that training has assigned to objects.

    Attributes:
        target: (R, 4) the objects, in the coder's units.
        label, logits: (R,) their classes, and the boxes' class logits.
        box_weight, class_weight: what each box's ordinary losses were multiplied by.
    """

    coded: CodedBoxes
    target: Tensor
    label: Tensor
    logits: Tensor
    box_weight: float | Tensor
    class_weight: float | Tensor


class Trained(NamedTuple):
    """A training pass: the ordinary losses, and what the added heads learn from on request."""

    losses: dict[str, Tensor]
    matched: Callable[[], Matched]
    proposed: Callable[[], list[Proposed]]


def size_tensor(shape: Sequence[Any], device: torch.device) -> Tensor:
    """(width, height) from Detectron2's (height, width), in a way that tracing can follow."""
    return shapes_to_tensor([shape[1], shape[0]], device).float()
