"""Backbones that train on a CPU in minutes: a narrow ResNet, and a pyramid without res5."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone, ResNet, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem


@BACKBONE_REGISTRY.register()
def build_small_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """Build the ResNet that MODEL.RESNETS sizes, with a pyramid if MODEL.FPN names its inputs."""
    resnet, fpn = cfg.MODEL.RESNETS, cfg.MODEL.FPN
    stem = BasicStem(input_shape.channels, resnet.STEM_OUT_CHANNELS, resnet.NORM)
    widths = [stem.out_channels, *(resnet.RES2_OUT_CHANNELS << stage for stage in range(4))]
    stages = [
        [BasicBlock(widths[i], widths[i + 1], stride=2 if i else 1, norm=resnet.NORM)]
        for i in range(4)
    ]
    bottom_up = ResNet(stem, stages, out_features=resnet.OUT_FEATURES)
    if not fpn.IN_FEATURES:
        return bottom_up
    return FPN(bottom_up, fpn.IN_FEATURES, fpn.OUT_CHANNELS, fpn.NORM)


@BACKBONE_REGISTRY.register()
def build_shallow_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """Build Detectron2's ResNet and pyramid up to res4, with p5 pooled from p4."""
    fpn, top_block = cfg.MODEL.FPN, LastLevelMaxPool()
    top_block.in_feature = "p4"
    bottom_up = build_resnet_backbone(cfg, input_shape)
    return FPN(bottom_up, fpn.IN_FEATURES, fpn.OUT_CHANNELS, fpn.NORM, top_block, fpn.FUSE_TYPE)
