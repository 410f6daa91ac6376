_BASE_: ../base/demo.yaml
OUTPUT_DIR: output/retinanet
MODEL:
  META_ARCHITECTURE: GaussianRetinaNet
  FPN:
    IN_FEATURES: [res3, res4]
  ANCHOR_GENERATOR:
    SIZES: [[33]]
    ASPECT_RATIOS: [[1.0]]
  RETINANET:
    IN_FEATURES: [p3]
    NUM_CONVS: 2
    SMOOTH_L1_LOSS_BETA: 0.0
    BBOX_REG_WEIGHTS: [5.0, 5.0, 5.0, 5.0]
SOLVER:
  MAX_ITER: 1200
