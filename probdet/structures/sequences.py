"""Which images belong to one video, and so are not independent of each other."""

import re

import numpy as np

from probdet.errors import InputError
from probdet.structures.columns import dense_codes
from probdet.structures.ground_truth import Images


def sequence_index(images: Images, sequence_pattern: str | None = None) -> np.ndarray:
    """Number the images' sequences. An image that belongs to none is a sequence by itself.

    Args:
        images: I images, whose `sequence` column is used if they have one.
        sequence_pattern: a regular expression that replaces that column. Images whose file names
            give the same match, or the same first group, are one sequence.

    Returns:
        (I,) numbers from 0.
    """
    return dense_codes(np.array(_sequence_names(images, sequence_pattern), dtype=object))


def _sequence_names(images: Images, pattern: str | None) -> list[str | int]:
    """Return the name of each image's sequence, or its own row if it belongs to none."""
    if pattern is not None:
        return [_matched_part(pattern, file_name) for file_name in images.file_name]
    if images.sequence is None:
        return list(range(len(images)))
    return [row if name is None else str(name) for row, name in enumerate(images.sequence)]


def _matched_part(pattern: str, file_name: str) -> str:
    try:
        match = re.search(pattern, file_name)
    except re.error as error:
        raise InputError(f"`sequence_pattern` is not a regular expression: {error}.") from None
    if match is None:
        raise InputError(
            f"`sequence_pattern` does not match {file_name!r}; it must match every image."
        )
    return match[1] if match.re.groups else match[0]
