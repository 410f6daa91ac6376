# For objects that a COCO detector finds already: DETR's decoder learns, on encodings computed once.
# `probdet train --data` adds the image size and the schedule.
VERSION: 2
SEED: 0
MODEL:
  META_ARCHITECTURE: GaussianDETR
  WEIGHTS: detr-r50
  RESNETS:
    OUT_FEATURES: [res5]
  DETR:
    FREEZE_ENCODER: true
DATALOADER:
  NUM_WORKERS: 0
INPUT:
  SIZE_ROUNDING: down
SOLVER:
  OPTIMIZER: ADAMW
  BASE_LR: 0.00005
  BACKBONE_MULTIPLIER: 0.1
  WEIGHT_DECAY: 0.0001
  LR_SCHEDULER_NAME: WarmupCosineLR
  KEEP_BEST_OF: 5
  AMP: {ENABLED: true}
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: full_model, CLIP_VALUE: 0.1}
