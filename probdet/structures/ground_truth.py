"""Annotated images, whichever format they came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from probdet.structures.columns import Columns, Id, id_array


@dataclass(frozen=True)
class Classes:
    """Category ids and names, in the order of the class vector."""

    ids: tuple[Id, ...]
    names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def id_column(self) -> np.ndarray:
        """The (K,) ids as an array, like `Predictions.category_id`."""
        return id_array(self.ids)


@dataclass(frozen=True, eq=False)
class Images(Columns):
    """One row per image. A size of 0 or an empty file name means that it is not known.

    Attributes:
        sequence: where the annotations name videos, the id of each image's video, or None for a
            still image. It is not part of `to_lists`, and so is not stored with predictions.
        folder: where the files are, if the annotations say so. It is not stored either.
        ignore_exif: whether boxes are always on the stored pixels, however EXIF turns a photo.
    """

    id: np.ndarray
    file_name: np.ndarray
    width: np.ndarray
    height: np.ndarray
    sequence: np.ndarray | None = None
    folder: str | None = None
    ignore_exif: bool = False

    @classmethod
    def of(
        cls,
        id: Sequence[Id],
        file_name: Sequence[str],
        width: Sequence[float] | None = None,
        height: Sequence[float] | None = None,
    ) -> Self:
        """Make the table from lists. Sizes are in pixels, and are unknown if left out."""
        sizes = (np.array(size or [0] * len(id), dtype=np.int64) for size in (width, height))
        return cls(id_array(id, "image ids"), np.array(file_name, dtype=object), *sizes)

    def to_lists(self) -> dict[str, list]:
        """Return the arguments of `of`, as a prediction file stores them."""
        return {
            name: getattr(self, name).tolist() for name in ("id", "file_name", "width", "height")
        }


@dataclass(frozen=True, eq=False)
class VerifiedLabels(Columns):
    """Image-level labels: rows of an image index, a class index and whether it is present.

    Attributes:
        not_exhaustive: True where only some of the class's objects in the image have a box.
    """

    image: np.ndarray
    label: np.ndarray
    present: np.ndarray
    not_exhaustive: np.ndarray | None = None


@dataclass(frozen=True)
class DatasetRules:
    """How a dataset is meant to be scored. The defaults are COCO's.

    Attributes:
        verified_classes_only: in each image, only the classes that are boxed or in
            `GroundTruth.verified` are scored.
        verified_labels_missing: the dataset has such labels, but their file was not found.
        challenge_ap: the dataset's own measure is the Open Images challenge's AP.
        lists_every_image: if false, detections on images that it omits are no mistake.
        gives_image_sizes: if false, boxes are in pixels only in the images whose size was found.
        maps_to_coco: a model with COCO's classes is scored in those, by Open Images' names.
        detections_per_image: if set, AP counts only so many of an image's best detections, of all
            classes together, in place of COCO's 100 of each class.
    """

    verified_classes_only: bool = False
    verified_labels_missing: bool = False
    challenge_ap: bool = False
    lists_every_image: bool = True
    gives_image_sizes: bool = True
    maps_to_coco: bool = False
    detections_per_image: int | None = None


@dataclass(frozen=True, eq=False)
class GroundTruth(Columns):
    """One row per annotated object.

    Attributes:
        image: (M,) index into `images`.
        label: (M,) index into `classes`.
        box: (M, 4) corners in pixels; in fractions of the image while `relative` is set.
        area: (M,) in square pixels, for COCO's size ranges.
        crowd: (M,) True for a crowd, a group-of box or a VOC "difficult" object.
        images, classes: all that the dataset lists, with or without objects.
        mask: (M,) COCO segmentations, if they were asked for.
        difficult: (M,) True for the crowds that are single objects, which are trained on.
        frequency: LVIS's group of each class: "r" (rare), "c" (common) or "f" (frequent).
        verified: image-level labels, such as Open Images has; see `DatasetRules`.
        parents: each class's direct superclasses.
        relative: whether boxes and areas are still fractions of the image; see `with_sizes`.
        source: the file's name, for messages.
        notes: what was assumed or mended in reading, for the user.
        files: all that was read, where that is more than `source`.
        rules: how the dataset is meant to be scored.
    """

    image: np.ndarray
    label: np.ndarray
    box: np.ndarray
    area: np.ndarray
    crowd: np.ndarray
    images: Images
    classes: Classes
    mask: np.ndarray | None = None
    verified: VerifiedLabels | None = None
    parents: tuple[tuple[int, ...], ...] = ()
    relative: bool = False
    source: str = "the ground truth"
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()
    rules: DatasetRules = DatasetRules()
    difficult: np.ndarray | None = None
    frequency: tuple[str, ...] = ()

    @property
    def trainable(self) -> np.ndarray:
        """(M,) True for single objects, even if evaluation ignores them as difficult."""
        return ~self.crowd if self.difficult is None else ~self.crowd | self.difficult

    def on_images(self, keep: np.ndarray) -> Self:
        """Return only the images where the mask `keep` is true, with their objects."""
        return self.on_image_rows(np.flatnonzero(keep))

    def on_image_rows(self, rows: Sequence[int] | np.ndarray) -> Self:
        """Return only these distinct rows of `images`, in this order, with their objects."""
        renumber = np.full(len(self.images), -1)
        renumber[rows] = np.arange(len(rows))
        keep = renumber >= 0
        objects, verified = self[keep[self.image]], self.verified
        if verified is not None:
            verified = verified[keep[verified.image]]
            verified = verified.replace(image=renumber[verified.image])
        image = renumber[objects.image]
        return objects.replace(image=image, images=self.images[rows], verified=verified)

    def with_sizes(self, width: np.ndarray, height: np.ndarray) -> Self:
        """Set each image's size, and turn relative boxes into pixels where it is known."""
        sized = self.replace(images=self.images.replace(width=width, height=height))
        if not self.relative:
            return sized
        scale = np.stack([width, height, width, height], 1).clip(min=1)[self.image]
        area = self.area * scale[:, 0] * scale[:, 1]
        return sized.replace(box=self.box * scale, area=area, relative=False)
