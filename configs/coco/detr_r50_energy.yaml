# Fine-tunes the published DETR: from scratch it would need 300 epochs.
_BASE_: ../base/coco.yaml
MODEL:
  META_ARCHITECTURE: GaussianDETR
  WEIGHTS: hf://facebook/detr-resnet-50@1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  RESNETS:
    STRIDE_IN_1X1: false
    OUT_FEATURES: [res5]
INPUT:
  FORMAT: RGB
  SIZE_ROUNDING: down
  MIN_SIZE_TRAIN: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800]
SOLVER:
  OPTIMIZER: ADAMW
  BASE_LR: 0.0001
  BACKBONE_MULTIPLIER: 0.1
  CLIP_GRADIENTS: {CLIP_VALUE: 0.1}
