"""Knowing an image again by its content, whatever its name or format."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from probdet.structures.columns import Columns

_SIDE = 12  # cells along each side of a thumbnail
_MAX_CELL_ERROR = 2  # grey levels by which lossy compression may move a cell
_MAX_RELATIVE_ERROR = 0.1  # the errors' root mean square, over the cells' standard deviation
_SAME_BACKGROUND = 0.8  # the share of cells in which two frames of a fixed camera agree


@dataclass(frozen=True, eq=False)
class Fingerprints(Columns):
    """One row of 153 bytes for each image that a model learned from.

    Attributes:
        digest: (N,) int64, a hash of the decoded pixels, which lossless copies share.
        thumbnail: (N, 144) uint8, the mean grey level in each cell of a 12 x 12 grid.
        head_only: (N,) True if only the Gaussian head of a frozen detector was fitted on it.
    """

    digest: np.ndarray
    thumbnail: np.ndarray
    head_only: np.ndarray

    @classmethod
    def of(cls, pixels: np.ndarray) -> Self:
        """Return the fingerprint of one (H, W, 3) uint8 RGB image."""
        digest = hashlib.sha256(np.ascontiguousarray(pixels).data).digest()
        grey = Image.fromarray(pixels).convert("L").convert("F")
        cells = np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BOX))
        thumbnail = np.rint(cells).astype(np.uint8)
        return cls(np.frombuffer(digest[:8], "<i8"), thumbnail.reshape(1, -1), np.zeros(1, bool))

    @classmethod
    def union(cls, parts: Sequence[Self | None]) -> Self | None:
        """Return each image of any part once, or None if no part is given."""
        if not (present := [part for part in parts if part is not None]):
            return None
        joined = cls.concatenate(present)
        joined = joined[np.argsort(joined.head_only, kind="stable")]  # the detector's come first
        return joined[np.unique(joined.digest, return_index=True)[1]]

    def __contains__(self, image: Self) -> bool:
        """Tell whether `image` is of an exact or compressed copy of one of these images."""
        if (self.digest == image.digest[0]).any():
            return True
        cells, rows = image.thumbnail[0].astype(np.int16), np.arange(len(self))
        for cell in range(0, _SIDE**2, _SIDE + 1):  # the diagonal rules out nearly all, cheaply
            rows = rows[abs(self.thumbnail[rows, cell] - cells[cell]) <= _MAX_CELL_ERROR]
        errors = (self.thumbnail[rows] - cells).astype(np.float32)
        small = abs(errors).max(axis=1) <= _MAX_CELL_ERROR
        slight = np.sqrt((errors**2).mean(axis=1)) < _MAX_RELATIVE_ERROR * cells.std()
        if not (small & slight).any():
            return False
        # Among a fixed camera's frames, a small object can move without changing any cell.
        shared = (abs(self.thumbnail - cells) <= _MAX_CELL_ERROR).mean(axis=1)
        return int(np.count_nonzero(shared >= _SAME_BACKGROUND)) == 1
