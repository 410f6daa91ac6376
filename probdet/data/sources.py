"""Image files with their ids."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from probdet.data import GroundTruth, Images, Predictions, read_ground_truth
from probdet.data.alignment import image_index
from probdet.data.class_alignment import model_classes
from probdet.data.conversion import with_classes
from probdet.data.images import image_folder, list_images, measured
from probdet.data.io import existing
from probdet.errors import InputError
from probdet.files import PathLike

_ANNOTATION_SUFFIXES = (".json", ".csv", ".tsv", ".txt", ".xml")


@dataclass(frozen=True, eq=False)
class Source:
    """Images, whose file names are relative to `folder`."""

    images: Images
    folder: Path

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice | np.ndarray) -> "Source":
        return Source(self.images[rows], self.folder)

    @classmethod
    def of(
        cls, gt: GroundTruth, folder: PathLike | None = None, option: str = "--images"
    ) -> "Source":
        return cls(gt.images, image_folder(gt.images, gt.source, folder, option))

    def with_sizes(self) -> "Source":
        return Source(measured(self.images, self.folder, np.ones(len(self), bool)), self.folder)


def find_source(given: PathLike | Sequence[PathLike], folder: PathLike | None = None) -> Source:
    """From an annotation file, which gives the ids, or from image files and folders.

    Without annotations, an image's id is its path from the folder that holds them all.
    """
    paths = [existing(p) for p in ([given] if isinstance(given, str | os.PathLike) else given)]
    first = paths[0]
    annotated = first.suffix.lower() in _ANNOTATION_SUFFIXES or (first / "Annotations").is_dir()
    if len(paths) == 1 and (annotated or (folder and first.is_dir())):
        return Source.of(read_ground_truth(first), folder)

    paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100  # keeps links' names
    files = [file for path in paths for file in (list_images(path) if path.is_dir() else [path])]
    if not files:
        raise InputError(f"{first} holds no images. If it holds annotations, add --images DIR.")
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in paths]))
    names = list(dict.fromkeys(file.relative_to(root).as_posix() for file in files))
    return Source(Images.of(names, names), root)


def locate_predictions(
    predictions: Predictions, gt: GroundTruth | None, folder: PathLike | None
) -> tuple[Predictions, Source, np.ndarray]:
    """The predictions with their class names, the images, and each detection's row among them.

    The images are those that `gt` lists, or else those that the predictions do.
    """
    if gt is not None:
        source = Source.of(gt, folder)
        predictions = with_classes(predictions, model_classes(gt, predictions), gt.source)
    elif (images := predictions.metadata.images) is not None:
        source = Source(images, image_folder(images, predictions.source, folder))
    else:
        raise InputError(f"{predictions.source} does not name its image files; add --gt.")
    owner, lenient = ("its own list", False) if gt is None else (gt.source, gt.verified is not None)
    image = image_index(source.images, predictions, owner, lenient)
    return predictions[image >= 0], source, image[image >= 0]
