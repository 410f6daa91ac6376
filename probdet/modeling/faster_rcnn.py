"""Faster R-CNN with Gaussian boxes. Shapes: P proposals, K classes, C channels."""

from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN, StandardROIHeads
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from probdet.errors import InputError
from probdet.modeling import caps, edges
from probdet.modeling.candidates import CodedBoxes
from probdet.modeling.coders import DeltaCoder
from probdet.modeling.detector import GaussianDetector, add_dropout
from probdet.modeling.passes import Matched, Proposed, Trained
from probdet.modeling.precision import full_precision


class _Outputs(NamedTuple):
    boxes: Tensor  # (P, 4), the proposals
    pooled: Tensor  # (P, channels of a map, S, S)
    features: Tensor  # (P, C)
    logits: Tensor  # (P, K + 1)
    deltas: Tensor  # (P, 4K) or (P, 4)


@META_ARCH_REGISTRY.register()
class GaussianFasterRCNN(GaussianDetector, GeneralizedRCNN):
    activation = "softmax"
    clips_candidates = True

    @configurable
    def __init__(self, *, options: CfgNode, detection_cap: caps.Cap, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if type(self.roi_heads) is not StandardROIHeads or self.roi_heads.mask_on:
            raise InputError("Faster R-CNN needs MODEL.ROI_HEADS.NAME StandardROIHeads, no masks.")
        output = self.roi_heads.box_predictor
        self.coder = DeltaCoder(output.box2box_transform.weights)
        self.nms_threshold, self.detection_cap = output.test_nms_thresh, detection_cap
        self.num_classes = output.num_classes
        self.boxes_per_proposal = output.bbox_pred.out_features // 4
        channels = output.bbox_pred.in_features
        add_dropout(self.roi_heads.box_head, options.DROPOUT)
        self.logit_sigma = None
        if options.LOGIT_VARIANCE:
            self.logit_sigma = nn.Linear(channels, output.cls_score.out_features)
        maps = self.backbone.output_shape()[self.roi_heads.box_in_features[0]]
        inputs = channels + 4 * maps.channels, edges.CONTEXT
        self.add_heads(options, inputs, self.boxes_per_proposal, initial_sigma=0.08)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            **super().from_config(cfg),
            "options": cfg.PROBDET,
            "detection_cap": caps.Cap.from_config(cfg, caps.DETECTIONS, cls.confident_score),
        }

    @property
    def dropout_scope(self) -> nn.Module:
        return self.roi_heads.box_head

    def encode(self, images: ImageList) -> tuple[Tensor, list[Instances]]:
        pyramid = self.backbone(images.tensor)
        proposals, _ = self.proposal_generator(images, pyramid)
        return self._pool(pyramid, proposals), proposals

    def _pool(self, pyramid: dict[str, Tensor], proposals: list[Instances]) -> Tensor:
        # ROIAlign gives the boxes the features' type, so these cannot be in half precision.
        maps = [pyramid[name].float() for name in self.roi_heads.box_in_features]
        with full_precision(maps[0]):
            return self.roi_heads.box_pooler(maps, [p.proposal_boxes for p in proposals])

    def _outputs(self, pooled: Tensor, proposals: list[Instances]) -> _Outputs:
        features = self.roi_heads.box_head(pooled).flatten(1).float()
        with full_precision(features):
            logits, deltas = self.roi_heads.box_predictor(features)
            if self.logit_sigma is not None:
                logits = self.with_logit_noise(logits, self.logit_sigma(features))
        boxes = torch.cat([image.proposal_boxes.tensor for image in proposals])
        return _Outputs(boxes, pooled, features, logits, deltas)

    def _coded(self, outputs: _Outputs, row: Tensor, label: Tensor) -> CodedBoxes:
        slot = label if self.boxes_per_proposal > 1 else torch.zeros_like(label)
        box = outputs.deltas.view(-1, self.boxes_per_proposal, 4)[row, slot], outputs.boxes[row]
        with full_precision(outputs.pooled):
            at_edges = edges.pooled_edges(outputs.pooled)[row]
        return CodedBoxes(edges.head_features(outputs.features[row], at_edges, *box), slot, *box)

    def propose(self, encoded: tuple[Tensor, list[Instances]]) -> list[Proposed]:
        return self._proposed(self._outputs(*encoded), encoded[1])

    def _proposed(self, outputs: _Outputs, proposals: list[Instances]) -> list[Proposed]:
        found, end = [], 0
        for image in proposals:
            start, end = end, end + image.proposal_boxes.tensor.shape[0]
            own = _Outputs(*(column[start:end] for column in outputs))
            probs = own.logits.softmax(1)
            threshold = self.roi_heads.box_predictor.test_score_thresh
            row, label = (probs[:, :-1] > threshold).nonzero().unbind(1)
            coded = self._coded(own, row, label)
            found.append(Proposed(label, probs[row, label], probs[row], coded))
        return found

    def training_pass(self, images: ImageList, targets: list[Instances]) -> Trained:
        pyramid = self.backbone(images.tensor)
        proposals, losses = self.proposal_generator(images, pyramid, targets)
        proposals = self.roi_heads.label_and_sample_proposals(proposals, targets)
        outputs = self._outputs(self._pool(pyramid, proposals), proposals)
        losses |= self.roi_heads.box_predictor.losses((outputs.logits, outputs.deltas), proposals)
        return Trained(
            losses,
            lambda: self._matched(outputs, proposals),
            lambda: self._proposed(outputs, proposals),
        )

    def _matched(self, outputs: _Outputs, proposals: list[Instances]) -> Matched:
        predictor = self.roi_heads.box_predictor
        label = torch.cat([p.gt_classes for p in proposals])
        # An image without objects has no `gt_boxes`, and no foreground rows either.
        true_boxes = torch.cat([getattr(p, "gt_boxes", p.proposal_boxes).tensor for p in proposals])
        # Detectron2 adds the true boxes to the proposals. Their error is 0 whatever the image
        # shows, so they would teach too small a sigma.
        proposed = (outputs.boxes != true_boxes).any(1)
        row = ((label < self.num_classes) & proposed).nonzero()[:, 0]
        weight = 1 / max(len(label), 1)
        coded = self._coded(outputs, row, label[row])
        target = predictor.box2box_transform.get_deltas(coded.reference, true_boxes[row])
        box_weight = weight * predictor.loss_weight.get("loss_box_reg", 1.0)
        return Matched(coded, target, label[row], outputs.logits[row], box_weight, weight)
