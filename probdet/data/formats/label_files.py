"""Datasets that keep one annotation file for each image: finding, naming and splitting those."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath

import numpy as np

from probdet.errors import InputError, first_few
from probdet.files import read_text, text_encoding

_SEARCHED_FILES = 20  # lists of images and notes may come before the first labels
_NOT_LABELS = re.compile(r"(_?(predefined_)?classes|class_?names|labels|readme.*|licen[sc]e)\.txt")
_EXTENSION = re.compile(r"\.(jpe?g|png|bmp|tiff?|webp|gif|p[pg]m|xml|txt)$", re.IGNORECASE)


def subfolder(folder: Path, *names: str) -> Path | None:
    """Return the subfolder with the first of these lower-case names, whatever its own case."""
    present = {child.name.lower(): child for child in sorted(folder.glob("*/"), reverse=True)}
    return next((present[name] for name in names if name in present), None)


def files_below(folder: Path, *suffixes: str) -> Iterator[Path]:
    """Yield the files with these suffixes in and below a folder, apart from hidden ones."""
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # a link that leads in a circle
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for name in sorted(names):
            if name.lower().endswith(suffixes) and not name.startswith("."):
                yield Path(parent, name)


def text_labels(folder: Path) -> Iterator[Path]:
    """Yield the text files in and below a folder, apart from class lists and notes."""
    files = files_below(folder, ".txt")
    return (file for file in files if not _NOT_LABELS.fullmatch(file.name.lower()))


def read_fields(file: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each line's place, for messages, and its fields. Blanks and comments are skipped."""
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if fields := line.partition("#")[0].strip("\x1a").split():
            yield f"{file}, line {number}", fields


def first_fields(path: Path) -> list[str]:
    """Return the first line of a class and numbers in a file or folder, which tells its format."""
    files = text_labels(path) if path.is_dir() else [path]
    starts = (_start_of(file) for file in files)
    for start in islice(filter(None, starts), _SEARCHED_FILES):
        lines = (line.partition("#")[0].strip("\x1a").split() for line in start.splitlines())
        fields = next(filter(None, lines), [])
        if len(fields) > 4 and all(re.fullmatch(r"[-+\d.,eE]+", word) for word in fields[1:5]):
            return fields
    return []


def _start_of(file: Path) -> str:
    """Return enough of a file to hold its first line whole, which a polygon may make long."""
    with file.open(encoding=text_encoding(file), errors="replace") as text:
        return text.read(1 << 20).strip()


def to_numbers(fields: Sequence[str], where: str) -> list[float]:
    """Return finite numbers. Fields are parted by spaces, so a comma in one is a decimal comma."""
    try:
        numbers = [float(field.replace(",", ".").replace("_", " ")) for field in fields]
        if np.isfinite(sum(numbers)):
            return numbers
    except ValueError:
        pass
    raise InputError(f"{where}: {first_few(fields, 8)} must be numbers with spaces between them.")


def without_extension(name: str) -> str:
    """Return an image's or a label file's path with forward slashes and no extension."""
    return _EXTENSION.sub("", name.replace("\\", "/")).removeprefix("./")


def image_ids(names: Sequence[str]) -> list[str]:
    """Return the files' stems, or their paths without extension if stems repeat."""
    paths = [without_extension(name) for name in names]
    for ids in ([path.rpartition("/")[2] for path in paths], paths):
        if len(set(ids)) == len(ids):
            return ids
    return list(names)


def listed_rows(split: Path, names: Sequence[str], kind: str) -> list[int]:
    """Find the files that a split's list names.

    Args:
        split: a text file with a stem or a file name on each line, and perhaps further columns.
        names: the annotation files' paths from their folder.
        kind: what those files are called, for messages.

    Returns:
        Indices into `names`, in the order of the list.
    """
    index = {without_extension(name): row for row, name in enumerate(names)}
    stems = Counter(PurePosixPath(path).name for path in index)
    for path, row in list(index.items()):
        if stems[stem := PurePosixPath(path).name] == 1:
            index[stem] = row
    rows, unknown = [], []
    for line in filter(None, (line.strip(" \t\x1a\xa0") for line in read_text(split).splitlines())):
        columns = (line, line.rsplit(maxsplit=1)[0], line.split()[0]) if line.split() else ()
        paths = [without_extension(column.strip('"')).split("/") for column in columns]
        tails = ("/".join(parts[start:]) for parts in paths for start in range(len(parts)))
        if (tail := next((tail for tail in tails if tail in index), None)) is not None:
            rows.append(index[tail])
        elif not line.startswith("#"):
            unknown.append(line)
    if unknown:
        raise InputError(f"{split}: there is no {kind} for {first_few(unknown)}; list their stems.")
    if not rows:
        raise InputError(f"{split} lists no images.")
    return list(dict.fromkeys(rows))
