"""Telling which annotated images a model or its calibration has already learned from.

This goes by file name where it can, since datasets, and even splits of one, reuse their ids.
"""

from collections.abc import Iterable

import numpy as np

from probdet.data.columns import id_array, positions
from probdet.data.ground_truth import Images
from probdet.data.predictions import Predictions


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
    """Either side may leave out a folder or a prefix, but two different ones tell images apart."""
    whole = set(names)
    known = {form for name in whole for form in _forms(name)}
    found = [name in known or not whole.isdisjoint(_forms(name)) for name in images.file_name]
    return np.array(found, bool)


def _forms(name: str) -> tuple[str, str, str]:
    """Also without its folder, and without a prefix such as COCO 2014 has before 2017's names."""
    base = name.rpartition("/")[2]
    return name, base, base.rpartition("_")[2]
