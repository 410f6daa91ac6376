"""DETR's set loss. Shapes: L layers, B images, Q queries, K classes.

Boxes are corners in fractions of the image.
"""

from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from detectron2.utils import comm
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchvision.ops import generalized_box_iou_loss

from probdet.modeling.detr.matcher import HungarianMatcher, centre_form


class Pairs(NamedTuple):
    """The matched rows among the B * Q, their objects, and the weights of one row's losses."""

    rows: Tensor
    boxes: Tensor
    labels: Tensor
    box_weight: Tensor
    class_weight: Tensor


class SetLoss:
    def __init__(self, detr: CfgNode) -> None:
        """`detr` is the config's MODEL.DETR node."""
        self.detr, self.matcher = detr, HungarianMatcher(detr.L1_WEIGHT, detr.GIOU_WEIGHT)

    def __call__(
        self, logits: Tensor, boxes: Tensor, targets: list[Instances]
    ) -> tuple[dict[str, Tensor], Pairs]:
        """From (L, B, Q, K + 1) and (L, B, Q, 4): the losses, and the last layer's pairs."""
        labels = [target.gt_classes for target in targets]
        true = [t.gt_boxes.tensor / boxes.new_tensor(t.image_size[::-1] * 2) for t in targets]
        per_box = 1 / _mean_over_processes(sum(map(len, labels)), boxes.device).clamp(min=1)
        layers = list(zip(logits, boxes, strict=True))[0 if self.detr.DEEP_SUPERVISION else -1 :]
        *earlier, (losses, pairs) = (self._layer(*layer, labels, true, per_box) for layer in layers)
        if earlier:
            auxiliary = [term for terms, _ in earlier for term in terms.values()]
            losses["loss_aux"] = torch.stack(auxiliary).sum()
        return losses, pairs

    def _layer(
        self,
        logits: Tensor,
        boxes: Tensor,
        labels: list[Tensor],
        true: list[Tensor],
        per_box: Tensor,
    ) -> tuple[dict[str, Tensor], Pairs]:
        matches = [self.matcher(*image) for image in zip(logits, boxes, labels, true, strict=True)]
        rows = torch.cat([query + i * logits.shape[1] for i, (query, _) in enumerate(matches)])
        target, label = (
            torch.cat([own[index] for own, (_, index) in zip(column, matches, strict=True)])
            for column in (true, labels)
        )
        wanted = torch.full_like(logits[..., 0], self.detr.NUM_CLASSES, dtype=torch.int64).flatten()
        wanted[rows] = label
        weights = logits.new_tensor([1] * self.detr.NUM_CLASSES + [self.detr.NO_OBJECT_WEIGHT])

        found, box_weight = boxes.flatten(0, 1)[rows], self.detr.L1_WEIGHT * per_box
        giou = generalized_box_iou_loss(found, target, "sum")
        losses = {
            "loss_cls": cross_entropy(logits.flatten(0, 1), wanted, weights),
            "loss_box_reg": box_weight * (centre_form(found) - centre_form(target)).abs().sum(),
            "loss_giou": self.detr.GIOU_WEIGHT * per_box * giou,
        }
        return losses, Pairs(rows, target, label, box_weight, 1 / weights[wanted].sum())


def _mean_over_processes(count: int, device: torch.device) -> Tensor:
    total = torch.tensor(float(count), device=device)
    if comm.get_world_size() > 1:
        torch.distributed.all_reduce(total)
    return total / comm.get_world_size()
