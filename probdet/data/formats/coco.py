"""Ground truth in COCO's annotation format."""

from collections import Counter
from operator import attrgetter
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from probdet.data.formats.json_file import read_json
from probdet.errors import InputError, first_few
from probdet.file_kinds import GROUND_TRUTH
from probdet.files import PathLike, atomic_path, first_text
from probdet.structures import Classes, GroundTruth, Images
from probdet.structures.boxes import from_xywh, to_xywh
from probdet.structures.columns import Id, id_array, positions
from probdet.structures.validation import check_boxes, refuse_rows


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    width: float | None = None
    height: float | None = None
    # What COCO-style video datasets call the sequence that a frame belongs to.
    video_id: Any = None
    vid_id: Any = None
    video_name: Any = None
    videoName: Any = None
    video: Any = None
    sequence_id: Any = None
    seq_id: Any = None
    sid: Any = None
    sequence_name: Any = None
    seq_name: Any = None
    sequence: Any = None
    seq: Any = None
    clip_id: Any = None
    scene_token: Any = None


_SEQUENCE_KEYS = _Image.__struct_fields__[_Image.__struct_fields__.index("video_id") :]
_NO_SEQUENCE = (None, "", -1)


class _Category(msgspec.Struct, gc=False):
    id: Id
    name: Id | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: bool | int | None = None


class _MaskAnnotation(_Annotation):
    segmentation: Any = None


A = TypeVar("A", bound=_Annotation)


class _File(msgspec.Struct, Generic[A]):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[A] = []


def recognise(path: Path) -> str | None:
    """Take any JSON object for COCO's annotations."""
    return GROUND_TRUTH if first_text(path).startswith("{") else None


def read_ground_truth(path: Path, masks: bool = False) -> GroundTruth:
    """Read an annotation file, and with `masks` its segmentations too."""
    kind: Any = _File[_MaskAnnotation] if masks else _File[_Annotation]
    file = read_json(path, kind, "a COCO annotation file")
    images, classes = _images(file.images, path), _classes(file.categories, path)
    annotations = file.annotations
    xywh = np.array([annotation.bbox for annotation in annotations]).reshape(-1, 4)
    box, area = (
        from_xywh(xywh),
        np.array([annotation.area for annotation in annotations], dtype=float),
    )
    check_boxes(box, f"{path}, annotation")
    return GroundTruth(
        image=_look_up(
            [annotation.image_id for annotation in annotations], images.id, "image_id", path
        ),
        label=_look_up(
            [annotation.category_id for annotation in annotations],
            classes.id_column,
            "category_id",
            path,
        ),
        box=box,
        area=np.where(np.isnan(area), xywh[:, 2] * xywh[:, 3], area),
        crowd=np.array([bool(annotation.iscrowd) for annotation in annotations], dtype=bool),
        mask=np.fromiter((annotation.segmentation for annotation in annotations), object)
        if masks
        else None,
        images=images,
        classes=classes,
        source=str(path),
    )


def _images(records: list[_Image], path: Path) -> Images:
    _check_ids([image.id for image in records], f"{path}: image ids")
    images = Images.of(
        [image.id for image in records],
        [(image.file_name or "").replace("\\", "/") for image in records],
        [_side(image.width) for image in records],
        [_side(image.height) for image in records],
    )
    return images.replace(sequence=_sequences(records))


def _sequences(records: list[_Image]) -> np.ndarray | None:
    """Return each image's sequence under the first key that the file uses, if it uses any."""
    for key in _SEQUENCE_KEYS:
        values = list(map(attrgetter(key), records))
        if any(value not in _NO_SEQUENCE for value in values):
            return np.fromiter(
                (None if value in _NO_SEQUENCE else value for value in values), object
            )
    return None


def _side(pixels: float | None) -> float:
    return pixels if pixels is not None and 0 < pixels < 2**31 else 0  # NaN is "unknown" too


def _classes(records: list[_Category], path: Path) -> Classes:
    if not records:
        raise InputError(f"{path} lists no categories; add them.")
    _check_ids([category.id for category in records], f"{path}: category ids")
    # Class vectors follow this order, so "10" must come after "9".
    numeric = all(str(category.id).isdecimal() for category in records)
    ordered = sorted(records, key=lambda category: int(category.id) if numeric else category.id)
    names = (str(category.id if category.name is None else category.name) for category in ordered)
    return Classes(tuple(category.id for category in ordered), tuple(names))


def _check_ids(ids: list[Id], where: str) -> None:
    id_array(ids, where)
    if repeated := [key for key, count in Counter(ids).items() if count > 1]:
        raise InputError(f"{where} {first_few(repeated)} are repeated; each needs its own.")


def _look_up(ids: list[Id], known: np.ndarray, key: str, path: Path) -> np.ndarray:
    rows = positions(id_array(ids, f"{path}: {key}s"), known)
    if (rows < 0).any():
        unknown, listed = ids[np.argmax(rows < 0)], first_few(known.tolist(), 3)
        problem = f"{key} {unknown!r} is not among the file's own ids ({listed}); list or fix it."
        refuse_rows(rows < 0, f"{path}, annotation", problem)
    return rows


def write(gt: GroundTruth, path: PathLike, **extra_columns: np.ndarray) -> None:
    """Write `gt` as a COCO file. Each of `extra_columns`, (M, ...), adds a field to each object."""
    annotations = {
        "id": np.arange(1, len(gt) + 1),
        "image_id": gt.images.id[gt.image],
        "category_id": gt.classes.id_column[gt.label],
        "bbox": to_xywh(gt.box),
        "area": gt.area,
        "iscrowd": gt.crowd.astype(int),
        **extra_columns,
    }
    images = gt.images.to_lists()
    if gt.images.sequence is not None:
        images["video_id"] = gt.images.sequence.tolist()
    file = {
        "info": {},
        "images": _rows(images),
        "categories": _rows({"id": list(gt.classes.ids), "name": list(gt.classes.names)}),
        "annotations": _rows({key: column.tolist() for key, column in annotations.items()}),
    }
    with atomic_path(path) as temporary:
        temporary.write_bytes(msgspec.json.encode(file))


def _rows(columns: dict[str, list]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
