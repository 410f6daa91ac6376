"""The keys that probdet adds to Detectron2's config, with their defaults."""

from detectron2.config import CfgNode, get_cfg

from probdet.devices import choose_device


def add_probdet_config(cfg: CfgNode) -> None:
    """Add probdet's keys to a Detectron2 config. docs/training.md describes them."""
    cfg.MODEL.DEVICE = choose_device()
    cfg.PROBDET = CfgNode(
        {
            "LOSS": "energy",
            "COVARIANCE": "full",
            "ANNEAL_ITERS": 0,
            "DROPOUT": 0.0,
            "LOGIT_VARIANCE": False,
            "HARDNESS": False,
            "EMBEDDING": {"DIM": 0, "WEIGHT": 0.05, "MARGIN": 5.0},
            "FREEZE_DETECTOR": False,
            "FIXED_CAPS": (),  # the keys of caps that hold for confident boxes too
            "KEYS_FROM_WEIGHTS": (),  # a record of the keys that a hub model's own config has set
            "HEAD": {"HIDDEN": 128, "DROPOUT": 0.0},
            "HEAD_FIT": {
                "EPOCHS": 24,
                "BATCH": 256,
                "LR": 0.003,
                "WEIGHT_DECAY": 0.1,
                "MIN_SCORE": 0.1,
                "DAMPING": 0.03,
            },
        }
    )
    cfg.MODEL.DETR = CfgNode(
        {
            "NUM_CLASSES": 80,
            "IN_FEATURE": "res5",
            "HIDDEN_DIM": 256,
            "NHEADS": 8,
            "DIM_FEEDFORWARD": 2048,
            "ENC_LAYERS": 6,
            "DEC_LAYERS": 6,
            "NUM_QUERIES": 100,
            "DROPOUT": 0.1,
            "DEEP_SUPERVISION": True,
            "NO_OBJECT_WEIGHT": 0.1,
            "L1_WEIGHT": 5.0,
            "GIOU_WEIGHT": 2.0,
            "SCORE_THRESH_TEST": 0.0,
            "LEARNED_POSITIONS": False,
            "UNDILATED_FIRST_BLOCK": False,  # of a dilated res5, as in timm and torchvision
        }
    )
    cfg.DATASETS.TRAIN_IMAGES = ()
    cfg.DATASETS.TEST_IMAGES = ()
    cfg.DATASETS.CALIBRATION = ()
    cfg.DATASETS.CALIBRATION_IMAGES = ()
    cfg.INPUT.SIZE_ROUNDING = "nearest"
    cfg.SOLVER.OPTIMIZER = "SGD"
    cfg.SOLVER.BACKBONE_MULTIPLIER = 1.0


def default_config() -> CfgNode:
    cfg = get_cfg()
    add_probdet_config(cfg)
    return cfg


def set_class_count(cfg: CfgNode, count: int) -> None:
    for node in (cfg.MODEL.RETINANET, cfg.MODEL.ROI_HEADS, cfg.MODEL.DETR):
        node.NUM_CLASSES = count
