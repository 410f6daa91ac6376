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
        """Return a column, which is blank if it is optional and the file lacks it."""
        return self._columns.get(_key(name), pa.repeat("", len(self._numbers)))

    def refuse(self, bad: np.ndarray, name: str, problem: str) -> None:
        """Raise `InputError` for the first row where `bad` is true, quoting its cell `name`."""
        if bad.any():
            row = int(bad.argmax())
            value = self._columns[_key(name)][row].as_py()
            where = f"{self._path}, data row {self._numbers[row]}"
            raise InputError(f"{where}: {name} is {value!r}; {problem}")

    def codes(self, name: str, numbering: dict[str, int], blank: bool = False) -> np.ndarray:
        """Return each cell's (N,) number in `numbering`, which grows by the new values."""
        encoded = self._column(name).dictionary_encode()
        values = encoded.dictionary.to_pylist()
        codes = np.array(
            [numbering.setdefault(value, len(numbering)) for value in values], np.int32
        )
        result = codes[encoded.indices.to_numpy()]
        self.refuse((result == numbering.get("", -1)) & (not blank), name, "fill it in.")
        return result

    def numbers(self, name: str, blank: bool = False) -> np.ndarray:
        """Return a column as (N,) floats. With `blank`, empty cells are allowed and give NaN."""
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
    """Read some columns of a CSV file, a few megabytes at a time.

    Args:
        path: the file, which may have title lines above its header.
        required: the columns by which the header is known. Case and punctuation do not count.
        optional: further columns to read if the file has them.

    Yields:
        Blocks of rows, without the blank ones.
    """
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


def guess_delimiter(lines: Sequence[str]) -> str:
    """Return the delimiter that is on the most lines, and of those the most frequent."""

    def frequency(mark: str) -> tuple[int, int]:
        return sum(mark in line for line in lines), sum(line.count(mark) for line in lines)

    return max(",;\t|", key=frequency)


def _skip_if_blank(row: csv.InvalidRow) -> str:
    return "error" if row.text.strip(" \t,;\x1a") else "skip"


def _header(path: Path, encoding: str, required: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the number of lines to skip, the delimiter, and the column keys."""
    most_present: list[str] = []
    with path.open(encoding=encoding, errors="replace") as file:
        for number, line in enumerate(islice(file, _SEARCHED_LINES), 1):
            delimiter = guess_delimiter([line])
            names = [_key(name) for name in line.split(delimiter)]
            present = [name for name in required if _key(name) in names]
            if len(present) == len(required):
                if number - 1 > _MAX_TITLE_LINES:
                    raise InputError(
                        f"{path} has {number - 1} lines above its header, and the limit is "
                        f"{_MAX_TITLE_LINES}. Remove them."
                    )
                return number, delimiter, names
            most_present = max(most_present, present, key=len)
    missing = ", ".join(name for name in required if name not in most_present)
    place = "" if most_present else f" The limit is {_MAX_TITLE_LINES} lines above the header."
    raise InputError(
        f"{path} lacks the columns {missing}; its header needs {', '.join(required)}.{place}"
    )
