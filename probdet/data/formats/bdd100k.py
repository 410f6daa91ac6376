"""BDD100K's labels and results, in Scalabel's format: a list of frames, each with its labels.

Scalabel counts a box's last pixel as inside it, so x2 and y2 grow by 1 here, as in its evaluator.
"""

import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from probdet.data.formats.class_lists import number_classes, tidy_name
from probdet.data.formats.json_file import read_json
from probdet.errors import InputError
from probdet.file_kinds import GROUND_TRUTH, PREDICTIONS
from probdet.files import first_text, text_encoding
from probdet.structures import GroundTruth, Images, Predictions
from probdet.structures.boxes import area

CLASSES = (
    *("pedestrian", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle"),
    *("traffic light", "traffic sign"),
)
# As in BDD100K's toolkit: names of earlier releases, and classes that are ignored as another.
_RENAMED = {
    "bike": "bicycle",
    "caravan": "car",
    "motor": "motorcycle",
    "person": "pedestrian",
    "van": "car",
}
_IGNORED_AS = {"other person": "pedestrian", "other vehicle": "car", "trailer": "truck"}
_SEARCHED_CHARACTERS = 1 << 20  # the first frames may have no boxes


class _Box(msgspec.Struct, gc=False):
    x1: float
    y1: float
    x2: float
    y2: float


class _Label(msgspec.Struct, gc=False):
    category: str | None = None
    box2d: _Box | None = None
    score: float | None = None
    attributes: dict[str, Any] | None = None


class _Size(msgspec.Struct, gc=False):
    width: int = 0
    height: int = 0


class _Frame(msgspec.Struct, gc=False):
    name: str
    videoName: str | None = None
    video_name: str | None = None
    size: _Size | None = None
    labels: list[_Label] | None = None


class _Dataset(msgspec.Struct):
    frames: list[_Frame]


class _Boxes(NamedTuple):
    """The frames, and for each of M boxes its frame, its class, its corners and its record."""

    images: Images
    image: list[int]
    names: list[str]
    box: np.ndarray
    labels: list[_Label]


def recognise(path: Path) -> str | None:
    """Take frames with a `box2d` for labels, or for results if they have scores."""
    if (file := next(iter(_files(path)), None)) is None:
        return None
    start = first_text(file)
    if '"image_id"' in start or not re.search(r'"(labels|frames|videoName|box2d)"\s*:', start):
        return None
    with file.open(encoding=text_encoding(file), errors="replace") as text:
        start = text.read(_SEARCHED_CHARACTERS)
    if '"box2d"' not in start:
        return None
    return PREDICTIONS if re.search(r'"score"\s*:\s*"?[-\d]', start) else GROUND_TRUTH


def read_ground_truth(path: Path) -> GroundTruth:
    """Read a label file, or a folder with one for each video. Image ids are the frames' names."""
    images, image, names, box, labels = _read_boxes(path)
    is_bdd = _has_official_classes(names)
    ignored = [is_bdd and name in _IGNORED_AS for name in names]
    marked = [_is_crowd(label.attributes or {}) for label in labels]
    if is_bdd:
        names = [_IGNORED_AS.get(name) or _RENAMED.get(name, name) for name in names]
    classes, label, notes = number_classes(names, image, official=CLASSES if is_bdd else ())
    return GroundTruth(
        image=np.array(image, np.int64),
        label=label,
        box=box,
        area=area(box),
        crowd=np.array(marked, bool) | np.array(ignored, bool),
        images=images,
        classes=classes,
        source=str(path),
        notes=notes,
    )


def read_predictions(path: Path) -> Predictions:
    """Read results. Image ids are the frames' names, and category ids are class names."""
    images, image, names, box, labels = _read_boxes(path)
    score = np.array([label.score for label in labels], float)
    if not np.isfinite(score).all():
        frame = images.id[image[np.isfinite(score).argmin()]]
        raise InputError(f"{path}, frame {frame!r}: a label has no score; add it.")
    if _has_official_classes(names):
        names = [_RENAMED.get(name, name) for name in names]
    return Predictions(images.id[image], np.array(names, object), score, box, source=str(path))


def _has_official_classes(names: list[str]) -> bool:
    """Tell BDD100K from another dataset that was labelled with Scalabel."""
    return set(names) <= {*CLASSES, *_RENAMED, *_IGNORED_AS}


def _is_crowd(attributes: dict[str, Any]) -> bool:
    flags = (attributes.get(key) for key in ("crowd", "Crowd", "ignored"))
    return any(str(flag).lower() in ("true", "1") for flag in flags)


def _files(path: Path) -> list[Path]:
    return sorted(path.glob("[!.]*.json")) if path.is_dir() else [path]


def _read_boxes(path: Path) -> _Boxes:
    frames: list[_Frame] = []
    kind: Any = list[_Frame] | _Dataset
    for file in _files(path):
        contents = read_json(file, kind, "a BDD100K file")
        frames += contents.frames if isinstance(contents, _Dataset) else contents
    image, names, corners, labels = [], [], [], []
    for row, frame in enumerate(frames):
        for number, label in enumerate(frame.labels or ()):
            if (box := label.box2d) is None:  # a lane or a drivable area
                continue
            sides = box.x2 + 1 - box.x1, box.y2 + 1 - box.y1
            if not (label.category and all(0 <= side < np.inf for side in sides)):
                raise InputError(
                    f"{path}, frame {frame.name!r}, label {number}: it needs a category, and a "
                    "box2d of finite numbers with x1 <= x2 and y1 <= y2."
                )
            image.append(row)
            names.append(tidy_name(label.category))
            corners.append((box.x1, box.y1, box.x2 + 1, box.y2 + 1))
            labels.append(label)
    return _Boxes(_images(frames, path), image, names, np.array(corners).reshape(-1, 4), labels)


def _images(frames: list[_Frame], path: Path) -> Images:
    videos = [frame.videoName or frame.video_name or None for frame in frames]
    ids = [frame.name for frame in frames]
    paths = [f"{video}/{name}" if video else name for video, name in zip(videos, ids, strict=True)]
    if repeated := [name for name, count in Counter(paths).items() if count > 1]:
        raise InputError(f"{path} lists the frame {repeated[0]!r} twice; remove one.")
    sizes = [frame.size or _Size() for frame in frames]
    images = Images.of(
        ids if len(set(ids)) == len(ids) else paths,
        paths,
        [size.width for size in sizes],
        [size.height for size in sizes],
    )
    return images.replace(sequence=np.array(videos, object) if any(videos) else None)
