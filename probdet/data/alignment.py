"""The join of predictions and ground truth, with image sizes measured from files where needed.

The join itself is in `probdet.structures.alignment`, which opens no file.
"""

from collections.abc import Mapping

import numpy as np

from probdet.errors import InputError
from probdet.files import PathLike
from probdet.structures import AlignedDetections, GroundTruth, Images, Predictions
from probdet.structures.alignment import join


def align(
    gt: GroundTruth,
    predictions: Predictions,
    images: PathLike | None = None,
    class_map: Mapping[str, str] | None = None,
    keep_fitted: bool = False,
) -> AlignedDetections:
    """Find each detection's image and class in the ground truth.

    Args:
        gt: the annotations.
        predictions: the N detections.
        images: the image folder, for sizes that neither side has.
        class_map: the ground truth's name for each class that the model names otherwise.
        keep_fitted: whether to keep the images that the model records having been fitted on.

    Returns:
        The detections that can be scored, at most N, with notes on those that were left out.

    Raises:
        InputError: if the two do not belong together.
    """

    def measure(table: Images, wanted: np.ndarray) -> Images:
        # Pillow is slow to import, and most ground truth gives its sizes.
        from probdet.data.images import image_folder, with_measured_sizes

        try:
            return with_measured_sizes(table, image_folder(table, gt.source, images), wanted)
        except InputError as error:
            raise InputError(
                f"Relative boxes need image sizes, which neither file has. {error}"
            ) from None

    return join(gt, predictions, class_map, keep_fitted, measure if images or gt.relative else None)
