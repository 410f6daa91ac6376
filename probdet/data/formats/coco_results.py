"""Predictions as a COCO result list.

The first record also holds the metadata, under a key that other readers ignore.
"""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import orjson
import simdjson

from probdet.data.formats.json_file import MAX_RECORD_BYTES, read_batches
from probdet.data.formats.records import (
    ID_COLUMNS,
    METADATA_KEY,
    REQUIRED,
    Records,
    empty_predictions,
    from_records,
    to_records,
)
from probdet.errors import InputError
from probdet.file_kinds import PREDICTIONS
from probdet.files import first_text
from probdet.structures import Metadata, Predictions
from probdet.structures.columns import id_array
from probdet.threads import map_ahead

# Each column's shape within a record, and its type.
Layout = dict[str, tuple[tuple[int, ...], str]]

_OPTIONAL = ("cls_prob", "bbox_covar")


def recognise(path: Path) -> str | None:
    """Take any JSON list for detections."""
    return PREDICTIONS if first_text(path).startswith("[") else None


def read_predictions(path: Path) -> Predictions:
    """Read and check a result list, a few megabytes at a time."""
    parts = list(_read_parts(path))
    if len({(part.image_id.dtype, part.category_id.dtype) for part in parts}) > 1:
        raise InputError(f"{path}: ids must be all whole numbers or all strings.")
    return Predictions.concatenate(parts) if parts else empty_predictions(Metadata(), str(path))


def _read_parts(path: Path) -> Iterator[Predictions]:
    first = 0
    for items in read_batches(path):
        if first == 0:
            metadata, layout = _describe(_plain(items[0]), path)
        yield from_records(_columns(items, layout, path, first), metadata, str(path), first)
        first += len(items)


def _plain(item: Any) -> Any:
    return item.as_dict() if isinstance(item, simdjson.Object) else item


def _describe(record: Any, path: Path) -> tuple[Metadata, Layout]:
    """Return the metadata and the columns of a file, which its first record decides."""
    if not isinstance(record, dict):
        raise InputError(f"{path}, record 0: expected an object with {', '.join(REQUIRED)}.")
    layout: Layout = {"bbox": ((4,), "float64"), "score": ((), "float64")}
    if isinstance(record.get("cls_prob"), list) and record["cls_prob"]:
        layout["cls_prob"] = ((len(record["cls_prob"]),), "float32")
    if record.get("bbox_covar"):
        layout["bbox_covar"] = ((4, 4), "float64")
    if METADATA_KEY not in record:
        return Metadata(), layout
    metadata = Metadata.from_dict(record[METADATA_KEY], str(path))
    try:
        return metadata, layout | msgspec.convert(record[METADATA_KEY].get("extras", {}), Layout)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} has damaged metadata ({error}); write it again.") from None


def _columns(items: list[Any], layout: Layout, path: Path, first: int) -> Records:
    try:
        return _convert(items, layout, path)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        for row, item in enumerate(items, first):
            if problem := _problem(_plain(item), layout):
                raise InputError(f"{path}, record {row}: {problem}") from None
        raise InputError(str(error)) from None


def _convert(items: list[Any], layout: Layout, path: Path) -> Records:
    columns = {
        key: id_array([item[key] for item in items], f"{path}: {key}s") for key in ID_COLUMNS
    }
    for key, (shape, dtype) in layout.items():
        if not shape:
            columns[key] = np.array([item[key] for item in items], dtype)
            continue
        buffers = [_doubles(item[key]) for item in items]
        if {buffer.nbytes for buffer in buffers} != {8 * math.prod(shape)}:
            raise ValueError(f"{path}: {key} has the wrong length.")
        columns[key] = np.frombuffer(b"".join(buffers)).reshape(-1, *shape).astype(dtype)
    for key in _OPTIONAL:
        if key not in layout and any(item.get(key) for item in items):
            raise ValueError(f"{path}: only some records have {key}.")
    return columns


def _doubles(value: Any) -> memoryview:
    if type(value) is simdjson.Array:
        try:
            return memoryview(value.as_buffer(of_type="d"))  # no Python object for each number
        except TypeError:
            value = value.as_list()
    return np.array(value, np.float64).data


def _problem(record: Any, layout: Layout) -> str:
    """Return what is wrong with one record, or an empty string."""
    if not isinstance(record, dict):
        return f"expected an object with {', '.join(REQUIRED)}."
    if missing := [key for key in (*ID_COLUMNS, *layout) if record.get(key) is None]:
        return f"{missing[0]} is missing; every record needs it."
    if extra := [key for key in _OPTIONAL if record.get(key) and key not in layout]:
        return f"it has {extra[0]}, but record 0 has no such list; give it for all or for none."
    for key, (shape, _) in layout.items():
        try:
            size = np.array(record[key], np.float64).size
        except (TypeError, ValueError):
            size = -1
        if size != math.prod(shape):
            actual = f"its length is {size}" if size >= 0 else f"it is {record[key]!r:.60}"
            wanted = f"hold {math.prod(shape)} numbers" if shape else "be a number"
            return f"{key} must {wanted}, but {actual}."
    return ""


def write_predictions(parts: Iterable[Predictions], path: Path) -> None:
    """Write one record on each line. The first part that has a detection gives the metadata."""
    with path.open("wb") as file:
        file.write(b"[")
        file.writelines(map_ahead(_encode, enumerate(filter(len, parts)), workers=1))
        file.write(b"]\n")


def _encode(numbered: tuple[int, Predictions]) -> bytes:
    """Return one part's records, each on a line of its own."""
    number, part = numbered
    columns = to_records(part)
    rows = zip(*map(_json_values, columns.values()), strict=True)
    records = [dict(zip(columns, row, strict=True)) for row in rows]
    if number == 0:
        extras = {
            name: (column.shape[1:], column.dtype.name) for name, column in part.extras.items()
        }
        records[0][METADATA_KEY] = {**part.metadata.to_dict(), "extras": extras}
    # orjson reads the arrays directly, and gives float32 only the digits that it has. With 80
    # classes, msgspec takes twice as long and writes half as much again.
    lines = [orjson.dumps(record, option=orjson.OPT_SERIALIZE_NUMPY) for record in records]
    if len(lines[0]) > MAX_RECORD_BYTES:
        raise InputError(
            f"The metadata of {part.source} is larger than the limit of {MAX_RECORD_BYTES >> 20} "
            "MB for one JSON record. Write a .parquet file instead."
        )
    return b",\n".join([b"", *lines] if number else lines)


def _json_values(column: np.ndarray) -> Iterable[Any]:
    if column.dtype.kind == "f" and not np.isfinite(column).all():  # JSON has no such numbers
        column = np.where(np.isfinite(column), column.astype(object), column.astype(str))
    plain = column.ndim == 1 or column.dtype.kind not in "fiub"
    return column.tolist() if plain else np.ascontiguousarray(column)
