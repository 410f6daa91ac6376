"""CSV files as spreadsheets save them, read in blocks."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from probdet.errors import InputError
from probdet.files import text_encoding
from probdet.progress import progress

_MAX_TITLE_LINES = 19
_SEARCHED_LINES = 1000  # further than a header may be, so as to say where it is
_BLOCK_BYTES = 4 << 20
_FLAGS = {"true": "1", "false": "0"}


class Rows:
    """Some rows of a CSV file. Columns are looked up by name, whatever its case."""

    def __init__(self, batch: pa.RecordBatch, path: Path, first: int) -> None:
        columns = {name: pc.utf8_trim_whitespace(batch[name]) for name in batch.schema.names}
        lengths = sum(pc.binary_length(column).to_numpy() for column in columns.values())
        filled = np.flatnonzero(lengths)  # spreadsheets leave rows of bare separators
        self._columns = {name: column.take(filled) for name, column in columns.items()}
        self._path, self._numbers = path, first + filled

    def _column(self, name: str) -> pa.Array:
        """An optional column that the file lacks is blank."""
        return self._columns.get(_key(name), pa.repeat("", len(self._numbers)))

    def refuse(self, bad: np.ndarray, name: str, problem: str) -> None:
        if bad.any():
            row = int(bad.argmax())
            value = self._columns[_key(name)][row].as_py()
            where = f"{self._path}, data row {self._numbers[row]}"
            raise InputError(f"{where}: {name} is {value!r}; {problem}")

    def codes(self, name: str, seen: dict[str, int], blank: bool = False) -> np.ndarray:
        """Each value's number in `seen`, which grows by the new ones."""
        encoded = self._column(name).dictionary_encode()
        values = encoded.dictionary.to_pylist()
        codes = np.array([seen.setdefault(v, len(seen)) for v in values], np.int32)
        result = codes[encoded.indices.to_numpy()]
        self.refuse((result == seen.get("", -1)) & (not blank), name, "fill it in.")
        return result

    def numbers(self, name: str, blank: bool = False) -> np.ndarray:
        """With `blank`, empty cells are allowed and give NaN."""
        column = self._column(name)
        try:
            values = column.cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            texts = pc.replace_substring(column, ",", ".").to_pylist()
            values = np.array([_number(text) for text in texts])
        excused = blank and pc.binary_length(column).to_numpy() == 0
        self.refuse(~(np.isfinite(values) | excused), name, "it must be a number.")
        return values


def _number(text: str) -> float:
    try:
        return float(_FLAGS.get(text.lower(), text))
    except ValueError:
        return np.nan


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def read_rows(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Rows]:
    """Stream the named columns of a CSV file."""
    encoding = text_encoding(path)
    skip, delimiter, names = _header(path, encoding, required)
    wanted = [key for key in map(_key, (*required, *optional)) if key in names]
    if repeated := [key for key in wanted if names.count(key) > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]}; remove one.")
    options = (
        csv.ReadOptions(
            skip_rows=skip, column_names=names, encoding=encoding, block_size=_BLOCK_BYTES
        ),
        csv.ParseOptions(delimiter=delimiter, invalid_row_handler=_skip_if_blank),
        csv.ConvertOptions(include_columns=wanted, column_types=dict.fromkeys(wanted, pa.string())),
    )
    first = 1
    try:
        for batch in progress(csv.open_csv(path, *options), "Reading", unit="block"):
            yield Rows(batch, path, first)
            first += len(batch)
    except pa.ArrowInvalid as error:
        if "straddl" in str(error):
            raise InputError(
                f"{path}: a row after data row {first - 1} is longer than the limit of "
                f"{_BLOCK_BYTES >> 20} MB. Shorten it, or close its quotation mark."
            ) from None
        if "Empty CSV" not in str(error):
            raise InputError(
                f"{path} is truncated or damaged ({error}). Fix that row, or save it as UTF-8 CSV."
            ) from None


def _skip_if_blank(row: csv.InvalidRow) -> str:
    return "error" if row.text.strip(" \t,;\x1a") else "skip"


def _header(path: Path, encoding: str, required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The lines to skip, the delimiter, and the column keys."""
    found: list[str] = []
    with path.open(encoding=encoding, errors="replace") as file:
        for number, line in enumerate(islice(file, _SEARCHED_LINES), 1):
            delimiter = max(",;\t|", key=line.count)
            names = [_key(name) for name in line.split(delimiter)]
            present = [name for name in required if _key(name) in names]
            if len(present) == len(required):
                if number - 1 > _MAX_TITLE_LINES:
                    raise InputError(
                        f"{path} has {number - 1} lines above its header, and the limit is "
                        f"{_MAX_TITLE_LINES}. Remove them."
                    )
                return number, delimiter, names
            found = max(found, present, key=len)
    missing = ", ".join(name for name in required if name not in found)
    place = "" if found else f" The limit is {_MAX_TITLE_LINES} lines above the header."
    raise InputError(
        f"{path} lacks the columns {missing}; its header needs {', '.join(required)}.{place}"
    )
