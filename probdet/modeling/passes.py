"""What one detector's forward pass hands to the code that all detectors share.

Shapes: R boxes, K classes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from detectron2.layers import shapes_to_tensor
from torch import Tensor

from probdet.modeling.candidates import CodedBoxes, Rows


@dataclass(frozen=True, eq=False)
class RawDetections(Rows):
    """One image's boxes above the score threshold, before decoding and before NMS.

    Attributes:
        label: (R,) class indices.
        score: (R,) the probability of that class.
        probs: (R, K) sigmoid values, or (R, K + 1) softmax values with background last.
        coded: the boxes, whose references are in pixels of the network's input.
    """

    label: Tensor
    score: Tensor
    probs: Tensor
    coded: CodedBoxes


class MatchedBoxes(NamedTuple):
    """The predicted boxes that training has assigned to objects.

    Attributes:
        coded: the predicted boxes.
        target: (R, 4) their objects' boxes, in the coder's units.
        label: (R,) their objects' classes.
        logits: (R, K) or (R, K + 1) the predicted class logits.
        box_weight: what each box's ordinary regression loss was multiplied by.
        class_weight: what each box's ordinary class loss was multiplied by.
    """

    coded: CodedBoxes
    target: Tensor
    label: Tensor
    logits: Tensor
    box_weight: float | Tensor
    class_weight: float | Tensor


class TrainingOutputs(NamedTuple):
    """The result of a training pass. The two functions are called only if a head needs them.

    Attributes:
        losses: the detector's ordinary losses, under Detectron2's names.
        matched: returns the boxes of the whole batch that were assigned to objects.
        raw_detections: returns each image's boxes as prediction would select them.
    """

    losses: dict[str, Tensor]
    matched: Callable[[], MatchedBoxes]
    raw_detections: Callable[[], list[RawDetections]]


def size_tensor(shape: Sequence[Any], device: torch.device) -> Tensor:
    """Return (width, height) from Detectron2's (height, width), in a way that tracing follows."""
    return shapes_to_tensor([shape[1], shape[0]], device).float()


def full_precision(like: Tensor) -> torch.autocast:
    """Return a context that switches mixed precision off on the device of `like`.

    Boxes, covariances and losses must stay in float32: in bfloat16, 640 px moves in steps of 4.
    """
    return torch.autocast(like.device.type, enabled=False)
