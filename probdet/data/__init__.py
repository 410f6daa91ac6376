"""Files: annotations and predictions in each format, images, and generated scenes."""

from probdet.data.io import convert, read_ground_truth, read_predictions, write_predictions
from probdet.structures.alignment import align

__all__ = ["align", "convert", "read_ground_truth", "read_predictions", "write_predictions"]
