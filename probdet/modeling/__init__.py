"""The detectors. Importing this package registers them with Detectron2."""

import warnings

from probdet.modeling.candidates import Candidates
from probdet.modeling.detector import GaussianDetector
from probdet.modeling.detr.model import GaussianDETR
from probdet.modeling.faster_rcnn import GaussianFasterRCNN
from probdet.modeling.retinanet import GaussianRetinaNet
from probdet.modeling.small_backbone import build_small_backbone

# Raised inside Detectron2 0.6's anchor generator; there is nothing for a user to do about it.
warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release")

__all__ = [
    "Candidates",
    "GaussianDETR",
    "GaussianDetector",
    "GaussianFasterRCNN",
    "GaussianRetinaNet",
    "build_small_backbone",
]
