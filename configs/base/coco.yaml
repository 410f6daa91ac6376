# Detectron2's 3x schedule on COCO, for 16 images per step.
VERSION: 2
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-50.pkl
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
INPUT:
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
SOLVER:
  IMS_PER_BATCH: 16
  STEPS: [210000, 250000]
  MAX_ITER: 270000
  # The likelihood's gradient grows as sigma shrinks.
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: full_model, CLIP_VALUE: 35.0}
PROBDET:
  ANNEAL_SHARE: 0.7777777777777778  # until the first drop of the learning rate
