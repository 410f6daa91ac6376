"""The join of predictions and ground truth, with image sizes measured from files where needed.

The join itself is in `probdet.structures.alignment`, which opens no file.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from probdet.errors import InputError
from probdet.files import PathLike
from probdet.structures import AlignedDetections, Classes, GroundTruth, Images, Predictions
from probdet.structures import corrections as correcting
from probdet.structures.alignment import MeasureImages, join, place
from probdet.structures.box_formats import image_sides, is_relative
from probdet.structures.corrections import Corrections
from probdet.structures.image_alignment import image_index


def align(
    gt: GroundTruth,
    predictions: Predictions,
    images: PathLike | None = None,
    class_map: Mapping[str, str] | None = None,
    keep_fitted: bool = False,
    *,
    where_needed: bool = False,
    **corrections: Any,
) -> AlignedDetections:
    """Find each detection's image and class in the ground truth.

    Args:
        gt: the annotations.
        predictions: the N detections.
        images: the image folder, for sizes that neither side has.
        class_map: the ground truth's name for each class that the model names otherwise.
        keep_fitted: whether to keep the images that the model records having been fitted on.
        where_needed: whether to skip a correction that these results are clearly better without.
        corrections: `box_format`, `class_shift`, `class_ids`, `score_scale` and `join_by_id`; see
            `correct_predictions`.

    Returns:
        The detections that can be scored, at most N, with notes on those that were left out. Their
        `predictions` are the corrected ones.

    Raises:
        InputError: if the two do not belong together, or if either seems to be misread.
    """
    settings = Corrections(**corrections)
    measure = _measurer(gt, predictions, settings, images)
    return join(gt, predictions, class_map, keep_fitted, measure, settings, where_needed)


def correct_predictions(
    predictions: Predictions,
    gt: GroundTruth | None = None,
    *,
    images: PathLike | None = None,
    image_size: tuple[int, int] | None = None,
    classes: Classes | None = None,
    box_format: str | None = None,
    class_shift: int | None = None,
    class_ids: str | Mapping[int, int | str] | None = None,
    score_scale: float | None = None,
    join_by_id: bool = False,
) -> Predictions:
    """Read another tool's results as it meant them, with or without ground truth.

    Args:
        predictions: the N detections, as they were read.
        gt: annotations of the same images, against which the reading is checked.
        images: the image folder. Relative boxes need it, `gt` or `image_size`.
        image_size: the width and height in pixels that all the images have.
        classes: the classes that `class_ids` refers to, in place of those of `gt`.
        box_format: what a box's four numbers are: "xywh", "xyxy", "cxcywh" or "yxyx" in pixels, or
            one of them followed by "-relative", "-percent" or "-permille" of the image.
        class_shift: added to each category id.
        class_ids: "from-0" or "from-1" if the ids are positions in the list of classes, or what
            each id stands for, as in "0=3,1=2" or {0: "nut", 1: "bolt"}.
        score_scale: what scores are divided by, such as 100.
        join_by_id: whether to join images by id even though their file names differ.

    Returns:
        The N detections with (N, 4) corners in pixels. They record what was corrected, so a second
        call changes nothing.

    Example:
        >>> results = read_predictions("corners.json")  # doctest: +SKIP
        >>> calibration.apply(correct_predictions(results, box_format="xyxy"))  # doctest: +SKIP
    """
    settings = Corrections(box_format, class_shift, class_ids, score_scale, join_by_id)
    if gt is not None:
        return place(gt, predictions, _measurer(gt, predictions, settings, images), settings)[1]
    predictions = correcting.with_box_format(predictions, box_format)
    correcting.check_boxes_alone(predictions)
    if predictions.metadata.relative:
        predictions = correcting.in_pixels(predictions, _sides(predictions, images, image_size))
    predictions = correcting.with_class_ids(predictions, settings, classes)
    return correcting.with_score_scale(predictions, score_scale)


def _measurer(
    gt: GroundTruth, predictions: Predictions, corrections: Corrections, folder: PathLike | None
) -> MeasureImages | None:
    """Return what reads sizes from the image files, if a folder is given or boxes are relative."""
    relative = predictions.metadata.relative or is_relative(corrections.box_format or "")
    if folder or gt.relative or relative:
        return partial(measure_images, listed_in=gt.source, folder=folder)
    return None


def measure_images(
    images: Images, wanted: np.ndarray, listed_in: str, folder: PathLike | None
) -> Images:
    """Return `images` with sizes from their files, where the mask `wanted` is true."""
    # Pillow is slow to import, and most ground truth gives its sizes.
    from probdet.data.images import image_folder, with_measured_sizes

    try:
        return with_measured_sizes(images, image_folder(images, listed_in, folder), wanted)
    except InputError as error:
        raise InputError(
            f"Relative boxes need image sizes, which neither file has. {error}"
        ) from None


def _sides(
    predictions: Predictions, folder: PathLike | None, size: tuple[int, int] | None
) -> np.ndarray:
    """Return (N, 4): the width, height, width and height of each detection's image."""
    if size is not None:
        return np.tile(size, (len(predictions), 2))
    images = predictions.metadata.images
    if images is None or not images.width.all():
        if folder is None:
            raise InputError(
                f"The boxes of {predictions.source} are relative, so they need their images' "
                "sizes. Give `gt`, a file that lists the images; `images`, their folder; or "
                "`image_size`, the width and height that all have."
            )
        from probdet.data.images import list_images

        names = [file.relative_to(folder).as_posix() for file in list_images(Path(folder))]
        images = Images.of(names, names)
    image = image_index(images, predictions, str(folder or "its own list"))
    if not images.width.all():
        wanted = np.bincount(image, minlength=len(images)) > 0
        images = measure_images(images, wanted, predictions.source, folder)
    return image_sides(images, image)
