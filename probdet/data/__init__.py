"""Ground truth and predictions: the two types that everything else works on, and their files."""

from probdet.data.alignment import Aligned, align
from probdet.data.conversion import convert
from probdet.data.ground_truth import Classes, GroundTruth, Images
from probdet.data.io import read_ground_truth, read_predictions, write_predictions
from probdet.data.predictions import Metadata, Predictions

__all__ = [
    "Aligned",
    "Classes",
    "GroundTruth",
    "Images",
    "Metadata",
    "Predictions",
    "align",
    "convert",
    "read_ground_truth",
    "read_predictions",
    "write_predictions",
]
