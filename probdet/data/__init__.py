"""Files: annotations and predictions in each format, images, and generated scenes."""

from probdet.data.alignment import align, correct_predictions
from probdet.data.io import convert, read_ground_truth, read_predictions, write_predictions

__all__ = [
    "align",
    "convert",
    "correct_predictions",
    "read_ground_truth",
    "read_predictions",
    "write_predictions",
]
