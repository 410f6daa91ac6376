"""Telling which annotated images a model or its calibration has already learned from.

A model recognises its training images by their content while it predicts, and lists them in the
metadata. The images of a packaged head or a calibration go by file name where they can, since
datasets, and even splits of one, reuse their ids.
"""

from collections.abc import Iterable

import numpy as np

from probdet.errors import InputError, first_few
from probdet.structures.columns import id_array, positions
from probdet.structures.ground_truth import Images
from probdet.structures.image_alignment import locate_images
from probdet.structures.predictions import Predictions


def fitted_images(images: Images, predictions: Predictions) -> np.ndarray:
    """A mask of the `images` that the model records having been fitted on."""
    if (fitted := predictions.metadata.fitted_on) is None:
        return np.zeros(len(images), bool)
    same_id = positions(images.id, fitted.id) >= 0
    return np.where(images.file_name == "", same_id, _named_among(images, fitted.file_name))


def training_images(images: Images, predictions: Predictions) -> np.ndarray:
    """A mask of the `images` that the model recognised by their content as training images."""
    seen, recognised = predictions.metadata.images, predictions.metadata.trained_on
    if seen is None or recognised is None:
        return np.zeros(len(images), bool)
    rows = locate_images(images, seen)[positions(seen.id, recognised.id) >= 0]
    return np.isin(np.arange(len(images)), rows)


def refuse_fitted(images: Images, predictions: Predictions, purpose: str) -> None:
    """Refuse images that the detector was trained on: it errs less there than on new ones.

    Args:
        images: the annotated images that are about to be used.
        predictions: the model's output, whose metadata tells which images it knew.
        purpose: a verb for the message, such as "certify" or "calibrate".

    Raises:
        InputError: if any of `images` is a training image.
    """
    if (known := training_images(images, predictions)).any():
        names = np.where(images.file_name == "", images.id, images.file_name)[known]
        raise InputError(
            f"The model of {predictions.source} was trained on {known.sum()} of these "
            f"{len(images)} images ({first_few(map(str, names))}), and errs less on them than on "
            f"new ones. Use other images to {purpose} it."
        )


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
