"""Labels written as plain documents, which is much faster than an object for each."""

from collections.abc import Iterator
from typing import Any

import fiftyone as fo
import numpy as np
from bson import ObjectId

from probdet.data import Images
from probdet.data.boxes import to_xywh
from probdet.data.columns import groups
from probdet.progress import progress

Columns = dict[str, np.ndarray]

_FIELD_TYPES = {"f": fo.FloatField, "i": fo.IntField, "b": fo.BooleanField, "O": fo.StringField}
_BUILT_IN = ("label", "confidence", "closed", "filled")
_IMAGES_PER_WRITE = 200


def sizes_of(images: Images, image: np.ndarray) -> np.ndarray:
    """(N, 2) width and height."""
    return np.stack([images.width, images.height], 1).clip(min=1)[image]


def relative_boxes(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """FiftyOne's (x, y, w, h) in fractions of the image."""
    return to_xywh(boxes) / np.tile(sizes, 2)


def write_labels(
    dataset: fo.Dataset,
    sample_ids: list[str],
    field: str,
    kind: type,
    image: np.ndarray,
    columns: Columns,
) -> None:
    """Fill a new `Detections` or `Polylines` field. Scalar columns become filterable."""
    container = kind.__name__.lower()
    dataset.add_sample_field(field, fo.EmbeddedDocumentField, embedded_doc_type=kind)
    for name, column in columns.items():
        if column.ndim == 1 and name not in _BUILT_IN and not name.startswith("probdet_"):
            declare(dataset, f"{field}.{container}.{name}", column)
    rows = groups(image, len(sample_ids))
    for start in progress(range(0, len(rows), _IMAGES_PER_WRITE), f"Loading {field}", unit="block"):
        block = slice(start, start + _IMAGES_PER_WRITE)
        chosen = np.concatenate(rows[block])
        labels = _documents(
            kind.__name__[:-1], {name: column[chosen] for name, column in columns.items()}
        )
        values = [
            {"_cls": kind.__name__, container: [next(labels) for _ in own]} for own in rows[block]
        ]
        dataset.set_values(
            field, dict(zip(sample_ids[block], values, strict=True)), key_field="id", validate=False
        )


def declare(dataset: fo.Dataset, path: str, column: np.ndarray) -> None:
    dataset.add_sample_field(path, _FIELD_TYPES[column.dtype.kind])


def to_values(column: np.ndarray) -> list[Any]:
    """NaN becomes None, which sorts and filters as missing."""
    if column.ndim == 1 and column.dtype.kind == "f":
        column = np.where(np.isnan(column), None, column)  # type: ignore[call-overload]
    return column.tolist()


def _documents(kind: str, columns: Columns) -> Iterator[dict[str, Any]]:
    for values in zip(*map(to_values, columns.values()), strict=True):
        yield {
            "_id": ObjectId(),
            "_cls": kind,
            "tags": [],
            **dict(zip(columns, values, strict=True)),
        }
