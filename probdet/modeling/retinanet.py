"""RetinaNet with Gaussian boxes. Shapes: B images, A anchors per cell, K classes, C channels."""

import math
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torchvision.ops import sigmoid_focal_loss

from probdet.modeling import edges
from probdet.modeling.candidates import CodedBoxes
from probdet.modeling.coders import DeltaCoder
from probdet.modeling.detector import GaussianDetector, Matched, Proposed, Trained, add_dropout
from probdet.modeling.precision import full_precision


class _Level(NamedTuple):
    """One pyramid level, with its H x W cells flattened."""

    logits: Tensor  # (B, HWA, K)
    deltas: Tensor  # (B, HWA, 4)
    features: Tensor  # (B, HW, C)
    anchors: Tensor  # (HWA, 4)
    maps: Tensor  # (B, C, H, W), the head's input
    stride: int


@META_ARCH_REGISTRY.register()
class GaussianRetinaNet(GaussianDetector, RetinaNet):
    activation = "sigmoid"

    @configurable
    def __init__(self, *, options: CfgNode, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.coder = DeltaCoder(self.box2box_transform.weights)
        self.nms_threshold, self.max_detections = (
            self.test_nms_thresh,
            self.max_detections_per_image,
        )
        self.cell_anchors = self.head.bbox_pred.out_channels // 4
        channels = self.head.bbox_pred.in_channels
        for tower in (self.head.cls_subnet, self.head.bbox_subnet):
            add_dropout(tower, options.DROPOUT)
        self.logit_sigma = None
        if options.LOGIT_VARIANCE:
            self.logit_sigma = nn.Conv2d(channels, self.head.cls_score.out_channels, 1)
        self.add_heads(options, (5 * channels, edges.CONTEXT), self.cell_anchors, initial_sigma=0.1)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        if cfg.MODEL.RETINANET.NORM != "GN":
            return {**super().from_config(cfg), "options": cfg.PROBDET}
        # Detectron2 0.6 tries the norm on one channel, which 32 groups do not divide.
        plain = cfg.clone()
        plain.merge_from_list(["MODEL.RETINANET.NORM", ""])
        arguments = cls.from_config(plain)
        shapes = [arguments["backbone"].output_shape()[f] for f in arguments["head_in_features"]]
        return {**arguments, "head": RetinaNetHead(plain, shapes, norm=_group_norm)}

    @property
    def dropout_scope(self) -> nn.Module:
        return self.head

    def encode(self, images: ImageList) -> list[Tensor]:
        pyramid = self.backbone(images.tensor)
        return [pyramid[name] for name in self.head_in_features]

    def _levels(self, pyramid: list[Tensor]) -> list[_Level]:
        levels = []
        generator = self.anchor_generator
        for maps, anchors, stride in zip(
            pyramid, generator(pyramid), generator.strides, strict=True
        ):
            class_features, box_features = self.head.cls_subnet(maps), self.head.bbox_subnet(maps)
            logits = _rows(self.head.cls_score(class_features), self.num_classes)
            if self.logit_sigma is not None:
                raw_sigma = _rows(self.logit_sigma(class_features), self.num_classes)
                logits = self.with_logit_noise(logits, raw_sigma)
            with full_precision(maps):
                deltas = _rows(self.head.bbox_pred(box_features.float()), 4)
            features = _rows(box_features, self.head.bbox_pred.in_channels)
            levels.append(_Level(logits, deltas, features, anchors.tensor, maps, stride))
        return levels

    def _coded(self, level: _Level, image: Tensor, anchor: Tensor) -> CodedBoxes:
        cell, slot = anchor // self.cell_anchors, anchor % self.cell_anchors
        box = level.deltas[image, anchor], level.anchors[anchor]
        with full_precision(level.maps):
            corners = self.box2box_transform.apply_deltas(box[0].detach(), box[1])
            at_edges = edges.sampled_edges(level.maps, image, corners / level.stride)
        return CodedBoxes(
            edges.head_features(level.features[image, cell], at_edges, *box), slot, *box
        )

    def propose(self, encoded: list[Tensor]) -> list[Proposed]:
        levels = self._levels(encoded)
        return [self._propose_image(levels, image) for image in range(len(encoded[0]))]

    def _propose_image(self, levels: list[_Level], image: int) -> Proposed:
        label, score, probs, coded = zip(
            *(self._best(level, image) for level in levels), strict=True
        )
        return Proposed(
            torch.cat(label), torch.cat(score), torch.cat(probs), CodedBoxes.concatenate(coded)
        )

    def _best(self, level: _Level, image: int) -> Proposed:
        """The level's top (anchor, class) pairs. Few anchors get as far as a whole sigmoid."""
        logits = level.logits[image]
        anchor = (logits.amax(1).float().sigmoid() > self.test_score_thresh).nonzero()[:, 0]
        probs = logits[anchor].float().sigmoid()
        row, label = (probs > self.test_score_thresh).nonzero().unbind(1)
        score, order = probs[row, label].sort(descending=True)
        top = slice(self.test_topk_candidates)
        row, label = row[order[top]], label[order[top]]
        return Proposed(
            label,
            score[top],
            probs[row],
            self._coded(level, torch.full_like(row, image), anchor[row]),
        )

    def training_pass(self, images: ImageList, targets: list[Instances]) -> Trained:
        levels = self._levels(self.encode(images))
        anchors = [Boxes(level.anchors) for level in levels]
        logits, deltas = (
            [level.logits.float() for level in levels],
            [level.deltas for level in levels],
        )
        with full_precision(images.tensor):
            labels, boxes = self.label_anchors(anchors, targets)
            losses = self.losses(anchors, logits, labels, deltas, boxes)
        return Trained(
            losses,
            lambda: self._matched(levels, labels, boxes),
            lambda: [self._propose_image(levels, image) for image in range(len(targets))],
        )

    def _matched(self, levels: list[_Level], labels: list[Tensor], boxes: list[Tensor]) -> Matched:
        parts, counts = [], [len(level.anchors) for level in levels]
        by_level = (torch.stack(x).split(counts, 1) for x in (labels, boxes))
        for level, label, box in zip(levels, *by_level, strict=True):
            at = ((label >= 0) & (label < self.num_classes)).nonzero().unbind(1)
            parts.append((self._coded(level, *at), box[at], label[at], level.logits[at].float()))
        pieces, *columns = zip(*parts, strict=True)
        coded, (box, label, logits) = CodedBoxes.concatenate(pieces), map(torch.cat, columns)
        target, weight = (
            self.box2box_transform.get_deltas(coded.reference, box),
            1 / self.loss_normalizer,
        )
        return Matched(coded, target, label, logits, weight, weight)

    def class_losses(self, logits: Tensor, label: Tensor) -> Tensor:
        wanted = torch.zeros_like(logits).scatter(1, label[:, None], 1)
        return sigmoid_focal_loss(logits, wanted, self.focal_loss_alpha, self.focal_loss_gamma).sum(
            1
        )


def _rows(maps: Tensor, width: int) -> Tensor:
    """(B, A * width, H, W) -> (B, HWA, width)."""
    return maps.permute(0, 2, 3, 1).reshape(maps.shape[0], -1, width)


def _group_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(math.gcd(32, channels), channels)
