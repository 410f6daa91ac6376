"""The realistic predictor (Wang and Vasconcelos 2018), trained beside a detector's classifier.

Each takes one step per batch against the other's detached output, and they share no weights.
"""

import torch
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchvision.ops import box_iou

from probdet.modeling.candidates import Candidates


class HardnessHead(nn.Module):
    """Starts from "one minus the score", and learns a residual from the box's features."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        output = nn.Linear(hidden, 1)
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
        self.residual = nn.Sequential(
            nn.LayerNorm(channels), nn.Linear(channels, hidden), nn.GELU(), output
        )

    def forward(self, features: Tensor, score: Tensor) -> Tensor:
        """(R,) logits of the chance of being wrong."""
        score = score.detach().clamp(1e-6, 1 - 1e-6)
        return self.residual(features.detach())[:, 0] - (score / (1 - score)).log()

    def loss(self, detections: list[Candidates], targets: list[Instances]) -> Tensor:
        """Cross entropy against 1 - p, where p is 0 for unmatched detections and duplicates."""
        found = Candidates.concatenate(detections)
        correct = torch.cat(
            [_is_correct(*image) for image in zip(detections, targets, strict=True)]
        )
        logits = self(found.coded.features, found.score)
        total = binary_cross_entropy_with_logits(logits, 1 - found.score * correct, reduction="sum")
        return total / max(len(found), 1)

    @torch.no_grad()
    def weights(self, features: Tensor, score: Tensor) -> Tensor:
        """For the class loss of matched boxes. Their mean is 1, which keeps the balance with
        the background."""
        hardness = self(features, score).sigmoid()
        return hardness / hardness.mean().clamp(min=1e-6)


def _is_correct(found: Candidates, target: Instances) -> Tensor:
    """The first of `found`, which is sorted by score, on each object of its class."""
    if not len(found) or not len(target):
        return torch.zeros_like(found.score, dtype=torch.bool)
    same_class = found.label[:, None] == target.gt_classes
    overlap = box_iou(found.mean, target.gt_boxes.tensor) * same_class
    claims = (overlap >= 0.5) & (overlap == overlap.amax(1, keepdim=True))
    return (claims & (claims.cumsum(0) == 1)).any(1)
