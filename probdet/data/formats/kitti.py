"""KITTI's object labels and results: a text file for each image, and a line for each object.

A line has the class, three attributes, the corners in pixels, and seven numbers for the 3D box,
which are not read. A result has its score after those.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from probdet.data.formats import label_files
from probdet.data.formats.class_lists import find_class_list, number_classes
from probdet.data.formats.label_files import subfolder
from probdet.errors import InputError
from probdet.file_kinds import GROUND_TRUTH, PREDICTIONS
from probdet.progress import progress
from probdet.structures import GroundTruth, Images, Predictions
from probdet.structures.boxes import area

CLASSES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc")
_LABEL_FIELDS = 15
_LABEL_FOLDERS = ("label_2", "labels", "label")


class _Objects(NamedTuple):
    """The files' paths from their folder, and each line's file, class, corners and score."""

    files: list[str]
    image: np.ndarray
    name: np.ndarray
    box: np.ndarray
    score: np.ndarray


def recognise(path: Path) -> str | None:
    """Take lines of a name and 14 numbers for labels, and of one more for results."""
    labels = _label_folder(path) or path
    fields = label_files.first_fields(labels) if labels.exists() else []
    if not fields or not fields[0][0].isalpha():
        return None
    return {_LABEL_FIELDS: GROUND_TRUTH, _LABEL_FIELDS + 1: PREDICTIONS}.get(len(fields))


def list_splits(path: Path) -> dict[str, Path]:
    """Return the lists in a dataset's ImageSets, by their stems."""
    folder = subfolder(path, "imagesets")
    return {file.stem: file for file in sorted(folder.glob("*.txt"))} if folder else {}


def read_ground_truth(path: Path) -> GroundTruth:
    """Read the dataset's folder, its label_2, a list in ImageSets, or one label file.

    Image ids are the files' stems. A DontCare region is a crowd of every class.
    """
    folder = _label_folder(path) or path.parent
    objects = _read_objects(path, _LABEL_FIELDS)
    dont_care = np.array([name.lower() == "dontcare" for name in objects.name], bool)
    single, regions = np.flatnonzero(~dont_care), np.flatnonzero(dont_care)
    root = folder.absolute().parent
    classes, label, notes = number_classes(
        objects.name[single].tolist(),
        objects.image[single].tolist(),
        find_class_list([folder, root]),
        CLASSES,
    )
    rows = np.r_[single, np.repeat(regions, len(classes))]
    names = [f"{label_files.without_extension(name)}.png" for name in objects.files]
    pictures = subfolder(root, "image_2")
    images = Images.of(label_files.image_ids(objects.files), names)
    gt = GroundTruth(
        image=objects.image[rows],
        label=np.r_[label, np.tile(np.arange(len(classes)), len(regions))],
        box=objects.box[rows],
        area=area(objects.box[rows]),
        crowd=dont_care[rows],
        images=images.replace(folder=str(pictures) if pictures else None),
        classes=classes,
        source=str(path),
        notes=notes,
    )
    if _is_split_list(path):
        return gt.on_image_rows(label_files.listed_rows(path, objects.files, "label file"))
    return gt


def read_predictions(path: Path) -> Predictions:
    """Read a folder of results, or one file. Image ids are stems, and category ids are names."""
    objects = _read_objects(path, _LABEL_FIELDS + 1)
    ids = np.array(label_files.image_ids(objects.files), object)
    official = {name.lower(): name for name in CLASSES}
    names = np.array([official.get(name.lower(), name) for name in objects.name], object)
    results = Predictions(ids[objects.image], names, objects.score, objects.box, source=str(path))
    return results[names != "DontCare"]


def _is_split_list(path: Path) -> bool:
    return path.is_file() and path.absolute().parent.name.lower() == "imagesets"


def _label_folder(path: Path) -> Path | None:
    """Return the folder of labels that a path stands for, or None if it is one label file."""
    if _is_split_list(path):
        path = path.absolute().parents[1]
    elif not path.is_dir():
        return None
    elif subfolder(path, "train", "val", "valid"):  # splits, which are not read as one
        return subfolder(path, "label_2") or path / "label_2"
    return subfolder(subfolder(path, "training") or path, *_LABEL_FOLDERS) or path


def _read_objects(path: Path, field_count: int) -> _Objects:
    folder = _label_folder(path)
    files = list(label_files.text_labels(folder)) if folder else [path]
    image, names, values = [], [], []
    for row, file in enumerate(progress(files, "Reading", unit="file")):
        for where, fields in label_files.read_fields(file):
            if len(fields) != field_count:
                raise InputError(
                    f"{where} has {len(fields)} fields, but needs {field_count}: KITTI's labels "
                    f"have {_LABEL_FIELDS}, and results a score too."
                )
            x1, y1, x2, y2, last = label_files.to_numbers([*fields[4:8], fields[-1]], where)
            if x2 < x1 or y2 < y1:
                raise InputError(f"{where}: the box must be left, top, right, bottom.")
            image.append(row)
            names.append(fields[0])
            values.append((x1, y1, x2, y2, last))
    table = np.array(values).reshape(-1, 5)
    return _Objects(
        [file.relative_to(folder or path.parent).as_posix() for file in files],
        np.array(image, np.int64),
        np.array(names, object),
        table[:, :4],
        table[:, 4],
    )
