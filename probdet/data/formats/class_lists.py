"""The classes of formats that name them object by object: their spelling and their order."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

import numpy as np

from probdet.errors import first_few
from probdet.files import read_text
from probdet.structures import Classes

# The names under which annotation tools save a class list, the most telling first.
_LIST_FILES = (
    r"_?(predefined_)?classes\.txt|class_?(names|list)\.txt",
    r"label_?(map|list)\.txt|.*\.names|.*\.labels|.*label_?map.*\.pbtxt",
    r"labels\.txt",
)
_PLACEHOLDERS = {"__ignore__", "_background_", "__background__", "background"}
_RARE = 0.02  # a misspelling is in one image, or in this share of those with the right spelling


class NumberedClasses(NamedTuple):
    """The classes, each of M objects' (M,) index in them, and notes on what was assumed."""

    classes: Classes
    label: np.ndarray
    notes: tuple[str, ...]


def tidy_name(name: str) -> str:
    """Return a name without invisible characters, and with plain single spaces."""
    visible = re.sub("[\x00\u200b\u200e\u200f\u2060\ufeff\u00ad]", "", name)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def find_class_list(folders: Iterable[Path]) -> Path | None:
    """Return the class list in the first of `folders` that has one."""
    for folder in folders:
        files = sorted(folder.iterdir())
        for pattern in map(re.compile, _LIST_FILES):
            for file in files:
                if pattern.fullmatch(file.name.lower()) and not file.name.startswith("."):
                    return file
    return None


def read_class_list(path: Path) -> list[str]:
    """Read one name a line, CVAT's `name:colour::` lines, or TensorFlow's label map."""
    text = read_text(path)
    if path.suffix.lower() == ".pbtxt":
        items = []
        for item in re.findall(r"\{(.*?)\}", text, re.DOTALL):
            number = re.search(r"\bid\s*:\s*(\d+)", item)
            name = re.search(r"\bname\s*:\s*['\"](.*?)['\"]", item)
            if number and name:
                items.append((int(number[1]), tidy_name(name[1])))
        return [name for _, name in sorted(items)]
    lines = (tidy_name(re.sub(r":[\d,]*:.*:.*", "", line)) for line in text.splitlines())
    return [line for line in lines if line.strip("\x1a") and not line.startswith("#")]


def number_classes(
    names: Sequence[str],
    image: Sequence[int],
    class_list: Path | None = None,
    official: Sequence[str] = (),
) -> NumberedClasses:
    """Give the classes ids from 1, in an order that a slip in one file does not change.

    The order is that of the dataset's list, and otherwise of the sorted names. Names that differ
    only in case or spacing are one class. Unlisted and seemingly misspelt names come last.

    Args:
        names: the class of each of M objects, as written.
        image: the M objects' images, as numbers.
        class_list: the file in which the dataset lists its classes, if it has one.
        official: the classes of the format's own dataset, used if most objects are of those.
    """
    tidy = {name: tidy_name(name) for name in set(names)}
    uses = Counter(tidy[name] for name in names)
    used_keys = {name.casefold() for name in uses}
    listed = read_class_list(class_list) if class_list else []
    listed = [name for name in listed if name not in _PLACEHOLDERS or name in uses]
    if used_keys.isdisjoint(name.casefold() for name in listed):
        official_keys = {name.casefold() for name in official}
        fitting = sum(count for name, count in uses.items() if name.casefold() in official_keys)
        is_official = fitting > len(names) / 2 or not names
        listed, class_list = list(official) if is_official else [], None

    spellings: dict[str, str] = {}
    for name in (*listed, *sorted(uses, key=lambda name: (-uses[name], name))):
        spellings.setdefault(name.casefold(), name)
    spelling = {name: name if name in listed else spellings[name.casefold()] for name in uses}
    images_of: dict[str, set[int]] = defaultdict(set)
    for name, row in zip(names, image, strict=True):
        images_of[spelling[tidy[name]]].add(row)

    notes = [f"Read the class {old!r} as {new!r}." for old, new in spelling.items() if old != new]
    if listed:
        last = sorted(set(images_of) - set(listed))
        order = [*dict.fromkeys(listed), *last]
        owner = class_list.name if class_list else "the dataset's official list"
        if class_list:
            notes.append(f"Category ids count from 1 in the order of {owner}.")
        if last:
            notes.append(f"The classes {first_few(last)} are not in {owner}, and come last.")
    else:
        slips = _misspellings({name: len(rows) for name, rows in images_of.items()})
        order = sorted(images_of, key=lambda name: (name in slips, name))
        if len(order) > 1:
            notes.append(
                f"There is no classes.txt, so category ids count from 1 through "
                f"{first_few(order, 20)}."
            )
        for slip, meant in sorted(slips.items()):
            notes.append(f"The rare class {slip!r} may be a misspelt {meant!r}, so it comes last.")
    index = {name: label for label, name in enumerate(order)}
    label = np.array([index[spelling[tidy[name]]] for name in names], np.int64)
    return NumberedClasses(Classes(tuple(range(1, len(order) + 1)), tuple(order)), label, (*notes,))


def _misspellings(image_counts: dict[str, int]) -> dict[str, str]:
    """Map each rare name that looks like a common one to that name."""
    slips = {}
    for name, count in image_counts.items():
        for other, other_count in image_counts.items():
            is_rare = other_count > 2 * count and count <= max(1, _RARE * other_count)
            if is_rare and _look_alike(name.casefold(), other.casefold()):
                slips[name] = other
    return slips


def _look_alike(name: str, other: str) -> bool:
    if re.findall(r"\d+", name) != re.findall(r"\d+", other) and re.search(r"\d", other):
        return False  # numbered classes, such as "grade 1" and "grade 2"
    if abs(len(name) - len(other)) > 1:
        return False
    return sorted(name) == sorted(other) or SequenceMatcher(None, name, other).ratio() >= 0.75
