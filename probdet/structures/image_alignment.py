"""Joining the images that a model saw to annotated ones, by id or by file name."""

from collections.abc import Iterable
from pathlib import PurePosixPath

import numpy as np

from probdet.structures.columns import positions
from probdet.structures.ground_truth import Images
from probdet.structures.predictions import Predictions
from probdet.structures.validation import unknown_ids


def image_index(
    images: Images, predictions: Predictions, owner: str, lenient: bool = False
) -> np.ndarray:
    """Find the image of each detection.

    Args:
        images: the images to look among.
        predictions: the N detections.
        owner: the name of the file that lists `images`, for messages.
        lenient: whether other images that the model is known to have seen are allowed.

    Returns:
        (N,) rows of `images`, with -1 for the other images that `lenient` allows.
    """
    predicted = predictions.metadata.images
    listed = None if predicted is None else positions(predictions.image_id, predicted.id)
    if predicted is not None and listed is not None and (listed >= 0).all():
        image = locate_images(images, predicted)[listed]
        if lenient and (image >= 0).any():
            return image
    else:
        image = positions(predictions.image_id, images.id)
    if (image < 0).any():
        raise unknown_ids("image", predictions.image_id[image < 0], images.id, predictions, owner)
    return image


def locate_images(annotated: Images, predicted: Images) -> np.ndarray:
    """Return each predicted image's row in `annotated`, or -1.

    Images go by id, unless their ids are only their file names, as on a plain folder. If no whole
    name then fits, names are tried without their folders, and then without their extensions.
    """
    if predicted.id.dtype != object or (predicted.id != predicted.file_name).any():
        return positions(predicted.id, annotated.id)
    rows = positions(predicted.file_name, annotated.file_name)
    if (rows >= 0).any():
        return rows
    for part in ("name", "stem"):
        wanted, offered = _path_part(predicted, part), _path_part(annotated, part)
        if len(set(wanted)) == len(wanted) and len(set(offered)) == len(offered):
            rows = np.where(rows < 0, positions(wanted, offered), rows)
    return rows


def _path_part(images: Images, part: str) -> np.ndarray:
    return np.array([getattr(PurePosixPath(name), part) for name in images.file_name], object)


def count_unpredicted(images: Images, predictions: Predictions) -> int:
    """Return how many of `images` the model never saw, or 0 if it lists none that it saw."""
    if (predicted := predictions.metadata.images) is None:
        return 0
    return len(images) - int(np.count_nonzero(np.unique(locate_images(images, predicted)) >= 0))


def with_recorded_sizes(images: Images, predictions: Predictions) -> Images:
    """Return `images` with the sizes that the model recorded for those that it saw."""
    if (predicted := predictions.metadata.images) is None:
        return images
    rows = locate_images(images, predicted)
    predicted, rows = predicted[rows >= 0], rows[rows >= 0]
    width, height = images.width.copy(), images.height.copy()
    width[rows], height[rows] = predicted.width, predicted.height
    return images.replace(width=width, height=height)


def named_among(images: Images, names: Iterable[str]) -> np.ndarray:
    """Return a mask of the `images` whose file names are among `names`.

    Either side may leave out a folder or a prefix, but two different ones tell images apart.
    """
    whole_names = set(names)
    all_forms = {form for name in whole_names for form in _name_forms(name)}
    is_named = [
        name in all_forms or not whole_names.isdisjoint(_name_forms(name))
        for name in images.file_name
    ]
    return np.array(is_named, bool)


def _name_forms(name: str) -> tuple[str, str, str]:
    """Return a name whole, without its folder, and without a prefix such as COCO 2014 has."""
    base = name.rpartition("/")[2]
    return name, base, base.rpartition("_")[2]
