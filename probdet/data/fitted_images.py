"""Telling which annotated images a model or its calibration has already learned from.

This goes by file name where it can, since datasets, and even splits of one, reuse their ids.
"""

import re
from collections.abc import Iterable

import numpy as np

from probdet.data.columns import id_array, positions
from probdet.data.ground_truth import Images
from probdet.data.predictions import Predictions

_PREFIX = re.compile(r"^.*/|COCO_[a-z]+2014_")  # COCO 2014 has 2017's images under longer names


def fitted_images(images: Images, predictions: Predictions) -> np.ndarray:
    """A mask of the `images` that the model records having been fitted on."""
    if (fitted := predictions.metadata.fitted_on) is None:
        return np.zeros(len(images), bool)
    same_id = positions(images.id, fitted.id) >= 0
    return np.where(images.file_name == "", same_id, _named_among(images, fitted.file_name))


def calibration_images(images: Images, predictions: Predictions) -> np.ndarray:
    """A mask of the `images` that a calibration of the predictions was fitted on."""
    if not (record := predictions.metadata.applied.get("calibration")):
        return np.zeros(len(images), bool)
    if record.get("file_names") and (images.file_name != "").all():
        return _named_among(images, record["file_names"])
    ids = id_array(record.get("image_ids", ()))
    # Predictions on a plain folder have their file names as ids.
    return (positions(images.id, ids) >= 0) | _named_among(images, map(str, ids))


def _named_among(images: Images, names: Iterable[str]) -> np.ndarray:
    """Either side may leave out the folder, but two different folders hold different images."""
    whole = set(names)
    known = whole | {_PREFIX.sub("", name) for name in whole}
    found = [name in known or _PREFIX.sub("", name) in whole for name in images.file_name]
    return np.array(found, bool)
