"""Predictions as Parquet: the columns of `records`, with the metadata in the file's schema."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from probdet.data.formats.json_file import TOO_DEEP
from probdet.data.formats.records import (
    ID_COLUMNS,
    METADATA_KEY,
    REQUIRED,
    empty_predictions,
    from_records,
    to_records,
)
from probdet.errors import InputError
from probdet.file_kinds import PARQUET_START, PREDICTIONS
from probdet.structures import Metadata, Predictions
from probdet.structures.columns import id_array
from probdet.structures.validation import refuse_rows
from probdet.threads import WORKERS, map_ahead

_MAX_METADATA_BYTES = 1 << 30
_SHAPES = {
    "bbox": lambda shape: shape == (4,),
    "score": lambda shape: shape == (),
    "cls_prob": lambda shape: len(shape) == 1 and shape[0] > 0,
    "bbox_covar": lambda shape: shape in ((4, 4), (16,)),
}


def recognise(path: Path) -> str | None:
    """Take any Parquet file for detections."""
    with path.open("rb") as file:
        return PREDICTIONS if file.read(len(PARQUET_START)) == PARQUET_START else None


def read_predictions(path: Path) -> Predictions:
    """Read and check a Parquet file, with its row groups in parallel."""
    try:
        return _read(path)
    except RecursionError:
        raise InputError(f"{path}, metadata: {TOO_DEEP}.") from None
    except (pa.ArrowException, json.JSONDecodeError, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # Arrow's own errors have no number
            raise
        if "size limit" in str(error):
            raise _too_much_metadata(path) from None
        raise InputError(
            f"{path} is truncated or not Parquet ({str(error).strip()}). Write or copy it again."
        ) from None


def _too_much_metadata(source: object) -> InputError:
    return InputError(
        f"The metadata of {source} is larger than the limit of 1 GB in Parquet. Split the images "
        "among several files."
    )


def _read(path: Path) -> Predictions:
    longest = _MAX_METADATA_BYTES * 3 // 2  # Arrow stores a second copy in base64, a third longer
    footer = pq.ParquetFile(path, thrift_string_size_limit=longest).metadata
    names = footer.schema.to_arrow_schema().names
    if missing := [name for name in REQUIRED if name not in names]:
        raise InputError(f"{path} has no column {missing[0]}; predictions need {REQUIRED}.")
    stored = (footer.metadata or {}).get(METADATA_KEY.encode())
    if stored and len(stored) > _MAX_METADATA_BYTES:
        raise _too_much_metadata(path)
    metadata = Metadata.from_dict(json.loads(stored), str(path)) if stored else Metadata()
    sizes = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
    starts = [0, *accumulate(sizes)]
    filled = [group for group, size in enumerate(sizes) if size]
    if not filled:
        return empty_predictions(metadata, str(path))

    def read_group(group: int) -> Predictions:
        with pq.ParquetFile(path, metadata=footer, pre_buffer=False) as file:
            table = file.read_row_group(group, use_threads=False)
        return from_records(_arrays(table, path, starts[group]), metadata, str(path), starts[group])

    def store(group: int, part: Predictions) -> None:
        if part.probs is not None and part.probs.shape[1:] != whole.probs.shape[1:]:  # type: ignore[union-attr]
            raise InputError(f"{path}, record {starts[group]}: cls_prob changes its length.")
        whole.assign(slice(starts[group], starts[group + 1]), part)

    # Row groups go straight into their place, so that the file is in memory only once.
    first = read_group(filled[0])
    whole = first.allocate(starts[-1])
    store(filled[0], first)
    with ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(lambda group: store(group, read_group(group)), filled[1:]))
    return whole


def _arrays(table: pa.Table, path: Path, first: int) -> dict[str, np.ndarray]:
    where = f"{path}, record"
    arrays = {
        name: _to_numpy(_whole(table[name]), name, where, first) for name in table.column_names
    }
    for name in ID_COLUMNS:
        if arrays[name].dtype != np.int64:
            arrays[name] = id_array(arrays[name].tolist(), f"{path}: {name}s")
    for name, shapes in _SHAPES.items():
        column = arrays.get(name)
        if column is not None and (column.dtype == object or not shapes(column.shape[1:])):
            raise InputError(f"{path}: column {name} has the wrong type, {table[name].type}.")
    if "bbox_covar" in arrays:
        arrays["bbox_covar"] = arrays["bbox_covar"].reshape(-1, 4, 4)
    return arrays


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()  # which copies


def _to_numpy(array: pa.Array, name: str, where: str, first: int) -> np.ndarray:
    shape = [len(array)]
    while True:
        if array.null_count:
            nulls = array.is_null().to_numpy(zero_copy_only=False).reshape(shape)
            refuse_rows(nulls, where, f"{name} is missing; every record needs it.", first)
        if pa.types.is_fixed_size_list(array.type):
            shape.append(array.type.list_size)
        elif pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
            lengths = np.diff(array.offsets.to_numpy()).reshape(shape)
            uneven = lengths != lengths.flat[0]
            refuse_rows(
                uneven, where, f"{name} has another length than in the records before.", first
            )
            shape.append(lengths.flat[0])
        elif pa.types.is_floating(array.type) or pa.types.is_integer(array.type):
            return np.from_dlpack(array).reshape(shape)  # `to_numpy` would import pandas
        else:
            return array.to_numpy(zero_copy_only=False).reshape(shape)
        array = array.values


def write_predictions(parts: Iterable[Predictions], path: Path) -> None:
    """Write each part as a row group. The first part gives the metadata."""
    parts = iter(parts)
    first = next(parts)
    first = first if len(first) else next(filter(len, parts), first)  # an empty file has no columns
    metadata = {METADATA_KEY: json.dumps(first.metadata.to_dict())}
    if len(metadata[METADATA_KEY]) > _MAX_METADATA_BYTES:
        raise _too_much_metadata(first.source)
    schema = _table(first).schema.with_metadata(metadata)
    # Floats neither repeat nor compress, and trying would slow down every read.
    ids = list(ID_COLUMNS)
    with pq.ParquetWriter(
        path, schema, compression="none", use_dictionary=ids, write_statistics=[*ids, "score"]
    ) as writer:
        for table in map_ahead(_table, filter(len, chain([first], parts)), workers=1):
            writer.write_table(table)


def _table(predictions: Predictions) -> pa.Table:
    arrays = {name: _to_arrow(column) for name, column in to_records(predictions).items()}
    schema = pa.schema(pa.field(name, array.type, nullable=False) for name, array in arrays.items())
    return pa.Table.from_arrays(list(arrays.values()), schema=schema)


def _to_arrow(column: np.ndarray) -> pa.Array:
    flat = column.ravel()
    if flat.dtype.kind in "fi":  # `pa.array` would import pandas
        buffers = [None, pa.py_buffer(flat)]
        array = pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), buffers)
    else:
        array = pa.array(flat, None if len(flat) or flat.dtype != object else "str")
    for size in reversed(column.shape[1:]):
        kind = pa.list_(pa.field("element", array.type, nullable=False), size)
        array = pa.FixedSizeListArray.from_arrays(array, type=kind)
    return array
