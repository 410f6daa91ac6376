"""One query for each object, by least total cost. Boxes are corners in fractions of the image."""

from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou


def centre_form(boxes: Tensor) -> Tensor:
    return box_convert(boxes, "xyxy", "cxcywh")


@dataclass(frozen=True)
class HungarianMatcher:
    l1_weight: float
    giou_weight: float

    @torch.no_grad()
    def __call__(
        self, logits: Tensor, boxes: Tensor, labels: Tensor, true_boxes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For one image's (Q, K + 1) logits and (Q, 4) boxes: the matched queries and objects."""
        cost = (
            self.l1_weight * torch.cdist(centre_form(boxes), centre_form(true_boxes), p=1)
            - self.giou_weight * generalized_box_iou(boxes, true_boxes)
            - logits.softmax(-1)[:, labels]
        )
        # A diverged model must get as far as the loss, whose check names the term and the images.
        query, target = linear_sum_assignment(cost.nan_to_num(0, 0, 0).cpu().numpy())
        return torch.as_tensor(query).to(labels), torch.as_tensor(target).to(labels)
