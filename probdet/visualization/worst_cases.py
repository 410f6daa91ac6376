"""Crops of the detections that are most wrong."""

import logging
from typing import NamedTuple

import numpy as np
from PIL import Image

from probdet.data.sources import ImageSource
from probdet.errors import InputError
from probdet.evaluation import Report
from probdet.evaluation.report import detection_results
from probdet.files import PathLike
from probdet.structures import AlignedDetections
from probdet.visualization.drawing import draw, read_listed_image

logger = logging.getLogger(__name__)

_CROPS_PER_KIND = 8
_CROP_SIDE = 300
_MARGIN = 1.4  # a crop's side, against that of the boxes in it
_MIN_EXTENT = 48  # in pixels of the image


class Crop(NamedTuple):
    """One detection and its object, drawn on the part of the image around them."""

    picture: Image.Image
    caption: str


def worst_cases(report: Report, images: PathLike) -> tuple[dict[str, list[Crop]], list[str]]:
    """Draw the worst detections of each kind of mistake.

    Args:
        report: only its detections at or above the score threshold count.
        images: the image folder.

    Returns:
        The crops under the title of each kind, worst first; and, for each image that a crop needed
        but that is missing, unreadable or of the wrong size, a sentence that names it.
    """
    results, kept = detection_results(report), report.details.kept
    source, score = ImageSource.of(kept.gt, images), kept.score[results["detection"]]
    is_false_positive = results["partition"] == "false_positive"
    # A detection may lie on an object of another class, and yet be correct for one of its own.
    is_wrong_class = results["wrong_class"] & ~results["correct"]
    badness_by_kind = {
        "Boxes that were surest and farthest off (highest NLL)": results["nll"],
        "Most confident false positives": np.where(is_false_positive, score, np.nan),
        "Most confident wrong classes": np.where(is_wrong_class, score, np.nan),
    }

    crops: dict[str, list[Crop]] = {}
    problems: list[str] = []
    for kind, badness in badness_by_kind.items():
        count = min(_CROPS_PER_KIND, np.isfinite(badness).sum())
        for row in np.argsort(-badness)[:count]:
            detection = kept[results["detection"][row]]
            try:
                crop = _crop(source, detection, results["object"][row], results["iou"][row])
            except InputError as error:
                if str(error) not in problems:
                    logger.warning("Skipped: %s", error)
                    problems.append(str(error))
                continue
            crops.setdefault(kind, []).append(crop)
    return crops, problems


def _crop(source: ImageSource, detection: AlignedDetections, object_row: int, iou: float) -> Crop:
    """Draw one detection and its object. `object_row` is -1 if it has none."""
    gt, image_row = detection.gt, detection.image[0]
    pixels = read_listed_image(source, image_row)
    true_boxes, finding = np.zeros((0, 4)), "no object"
    if object_row >= 0:
        true_boxes = gt.box[[object_row]]
        finding = f"{gt.classes.names[gt.label[object_row]]}, IoU {iou:.2f}"

    shown = detection.predictions[detection.row].with_metadata(classes=gt.classes)
    shown = shown.replace(category_id=gt.classes.id_column[detection.label])
    window = _window_around(np.vstack([detection.mean, true_boxes]), np.array(pixels.shape[1::-1]))
    picture = draw(pixels, shown, true_boxes, window, _CROP_SIDE)
    return Crop(picture, f"{gt.images.file_name[image_row]}: {finding}")


def _window_around(boxes: np.ndarray, image_size: np.ndarray) -> tuple[float, float, float, float]:
    """Return the corners of a square around `boxes` (N, 4), moved and cut to fit in the image."""
    low, high = boxes[:, :2].min(0), boxes[:, 2:].max(0)
    extent = np.minimum(max(_MARGIN * (high - low).max(), _MIN_EXTENT), image_size)
    corner = ((low + high - extent) / 2).clip(0, image_size - extent)
    return (*corner, *np.minimum(corner + extent, image_size))
