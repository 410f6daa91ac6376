"""Image files with their ids."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from probdet.data.images import image_folder, list_images, with_measured_sizes
from probdet.data.io import existing_path, read_ground_truth
from probdet.errors import InputError
from probdet.files import PathLike
from probdet.structures import GroundTruth, Images, Predictions
from probdet.structures.alignment import image_index
from probdet.structures.class_alignment import model_classes, with_classes

_ANNOTATION_SUFFIXES = (".json", ".csv", ".tsv", ".txt", ".xml")


@dataclass(frozen=True, eq=False)
class ImageSource:
    """Images, whose file names are relative to `folder`."""

    images: Images
    folder: Path

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice | np.ndarray) -> "ImageSource":
        return ImageSource(self.images[rows], self.folder)

    @classmethod
    def of(
        cls, gt: GroundTruth, folder: PathLike | None = None, option: str = "--images"
    ) -> "ImageSource":
        return cls(gt.images, image_folder(gt.images, gt.source, folder, option))

    def with_sizes(self) -> "ImageSource":
        return ImageSource(
            with_measured_sizes(self.images, self.folder, np.ones(len(self), bool)), self.folder
        )


def find_source(
    given: PathLike | Sequence[PathLike], folder: PathLike | None = None
) -> ImageSource:
    """From an annotation file, which gives the ids, or from image files and folders.

    Without annotations, an image's id is its path from the folder that holds them all.
    """
    paths = [existing_path(p) for p in ([given] if isinstance(given, str | os.PathLike) else given)]
    first = paths[0]
    annotated = first.suffix.lower() in _ANNOTATION_SUFFIXES or (first / "Annotations").is_dir()
    if len(paths) == 1 and (annotated or (folder and first.is_dir())):
        return ImageSource.of(read_ground_truth(first), folder)

    paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100  # keeps links' names
    files = [file for path in paths for file in (list_images(path) if path.is_dir() else [path])]
    if not files:
        raise InputError(f"{first} holds no images. If it holds annotations, add --images DIR.")
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in paths]))
    names = list(dict.fromkeys(file.relative_to(root).as_posix() for file in files))
    return ImageSource(Images.of(names, names), root)


def locate_predictions(
    predictions: Predictions, gt: GroundTruth | None, folder: PathLike | None
) -> tuple[Predictions, ImageSource, np.ndarray]:
    """The predictions with their class names, the images, and each detection's row among them.

    The images are those that `gt` lists, or else those that the predictions do.
    """
    if gt is not None:
        source = ImageSource.of(gt, folder)
        predictions = with_classes(predictions, model_classes(gt, predictions), gt.source)
    elif (images := predictions.metadata.images) is not None:
        source = ImageSource(images, image_folder(images, predictions.source, folder))
    else:
        raise InputError(f"{predictions.source} does not name its image files; add --gt.")
    owner, lenient = (
        ("its own list", False) if gt is None else (gt.source, not gt.rules.lists_every_image)
    )
    image = image_index(source.images, predictions, owner, lenient)
    return predictions[image >= 0], source, image[image >= 0]
