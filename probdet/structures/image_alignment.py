"""Finding the images that a model saw among annotated ones, by id or by file name."""

from pathlib import PurePosixPath

import numpy as np

from probdet.structures.columns import positions
from probdet.structures.ground_truth import Images


def locate_images(known: Images, seen: Images) -> np.ndarray:
    """Each seen image's row in `known`, or -1. Images that only have a file name go by that."""
    if seen.id.dtype != object or (seen.id != seen.file_name).any():
        return positions(seen.id, known.id)
    found = positions(seen.file_name, known.file_name)
    for part in ("name", "stem") if (found < 0).all() else ():
        ours, theirs = (_path_part(images, part) for images in (seen, known))
        if len(set(ours)) == len(ours) and len(set(theirs)) == len(theirs):
            found = np.where(found < 0, positions(ours, theirs), found)
    return found


def _path_part(images: Images, part: str) -> np.ndarray:
    return np.array([getattr(PurePosixPath(name), part) for name in images.file_name], object)
