"""The independent units of a certificate, images or whole sequences, and their random split."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from probdet.errors import InputError
from probdet.structures import Images
from probdet.structures.columns import dense_codes

DESIGN_SHARE = 0.25


@dataclass(frozen=True)
class Units:
    """Images grouped into units, which are numbered in random order.

    The first units are the design set, on which everything is chosen. The others are the test
    set, which only passes or fails those choices.

    Attributes:
        of_image: (I,) each image's unit.
        count: the number of units.
        longest: the most images in a unit.
    """

    of_image: np.ndarray
    count: int
    longest: int

    @classmethod
    def split(cls, images: Images, sequence_pattern: str | None, seed: int) -> Self:
        """Group by `sequence_pattern`, or else by the sequences that the annotations name."""
        sequence = dense_codes(np.array(_sequence_names(images, sequence_pattern), dtype=object))
        lengths = np.bincount(sequence)
        shuffled = np.random.default_rng(seed).permutation(len(lengths))
        return cls(shuffled[sequence], len(lengths), int(lengths.max(initial=1)))

    @property
    def design_count(self) -> int:
        return round(DESIGN_SHARE * self.count)

    @property
    def is_design_image(self) -> np.ndarray:
        """A mask (I,) of the images in the design set."""
        return self.of_image < self.design_count

    @property
    def noun(self) -> str:
        return "sequences" if self.longest > 1 else "images"

    def design_and_test(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cut an array with one row for each unit into the two sets."""
        return rows[: self.design_count], rows[self.design_count :]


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
