_BASE_: ../base/bccd.yaml
MODEL:
  META_ARCHITECTURE: GaussianRetinaNet
  RETINANET:
    IN_FEATURES: [p3, p4, p5]
    NUM_CONVS: 2
    NORM: GN
    SMOOTH_L1_LOSS_BETA: 0.0
    BBOX_REG_WEIGHTS: [5.0, 5.0, 5.0, 5.0]
