"""Ground truth from Open Images' official files."""

import csv
import re
from collections import defaultdict
from pathlib import Path

import msgspec
import numpy as np

from probdet.data.boxes import area
from probdet.data.csv_file import read_rows
from probdet.data.ground_truth import Classes, GroundTruth, Images, VerifiedLabels
from probdet.data.json_file import read_json
from probdet.errors import InputError, first_few
from probdet.files import PathLike, read_text

_CORNERS = ("XMin", "YMin", "XMax", "YMax")
_SPLIT = re.compile(r"(?<![a-z])(train|val|test)")
_COMPANIONS = {
    "labels": r"(?!.*(machine|class.*desc)).*(label|classification).*\.csv",
    "class-names": r".*class.*desc.*\.csv|classes\.csv",
    "hierarchy": r".*hierarchy.*\.json",
}


class _Node(msgspec.Struct, rename="pascal"):
    label_name: str
    subcategory: list["_Node"] = []
    part: list["_Node"] = []


def read(
    path: Path,
    labels: PathLike | None = None,
    class_names: PathLike | None = None,
    hierarchy: PathLike | None = None,
) -> GroundTruth:
    """From the box CSV. The other files are looked for beside it unless they are given.

    Boxes are relative until `GroundTruth.with_sizes` is called. Category ids are the label names.
    """
    labels = labels or _companion(path, "labels")
    class_names = class_names or _companion(path, "class-names")
    hierarchy = hierarchy or _companion(path, "hierarchy")

    image_ids: dict[str, int] = {}
    seen: dict[str, int] = {}
    image, code, box, group = _boxes(path, image_ids, seen)
    boxed = list(seen)
    verified = _labels(Path(labels) if labels else None, image_ids, seen)
    _check_ids(list(image_ids), path)

    parents = _parents(Path(hierarchy)) if hierarchy else {}
    names = _names(Path(class_names)) if class_names else {key: key for key in [*seen, *parents]}
    if unknown := [key for key in boxed if key not in names]:
        raise InputError(
            f"{path}: the labels {first_few(unknown)} are not in {class_names}. Give the class "
            "descriptions of the same release with --class-names."
        )
    index = {key: number for number, key in enumerate(sorted(names))}
    label = np.array([index.get(key, -1) for key in seen], np.int64)
    verified = verified.replace(label=label[verified.label])
    return GroundTruth(
        image=image,
        label=label[code],
        box=box,
        area=area(box),
        crowd=group,
        images=Images.of(list(image_ids), [f"{key}.jpg" for key in image_ids]),
        classes=Classes(tuple(index), tuple(names[key] for key in index)),
        verified=verified[verified.label >= 0],
        parents=tuple(tuple(index[p] for p in parents.get(key, ()) if p in index) for key in index),
        relative=True,
        source=str(path),
        files=tuple(Path(file) for file in (path, labels, class_names, hierarchy) if file),
    )


def _companion(boxes: Path, kind: str) -> Path | None:
    def same_split(file: Path) -> bool:
        ours, theirs = (set(_SPLIT.findall(f.name.lower())) for f in (boxes, file))
        return not ours or not theirs or ours == theirs

    beside = [*boxes.parent.iterdir(), *boxes.absolute().parent.parent.glob("metadata/*")]
    found = [f for f in beside if re.fullmatch(_COMPANIONS[kind], f.name.lower()) and same_split(f)]
    found = sorted(f for f in found if f.name != boxes.name and not f.name.startswith("."))
    found = [file for file in found if "boxable" in file.name] or found
    if len(found) > 1:
        names = first_few(file.name for file in found)
        raise InputError(f"{boxes}: {names} could each be its {kind} file; name one with --{kind}.")
    return found[0] if found else None


def _boxes(path: Path, images: dict[str, int], labels: dict[str, int]) -> list[np.ndarray]:
    parts = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros((0, 4)), np.zeros(0, bool))]
    for rows in read_rows(path, ("ImageID", "LabelName", *_CORNERS), ["IsGroupOf"]):
        corners = [rows.numbers(name) for name in _CORNERS]
        for name, values in zip(_CORNERS, corners, strict=True):
            rows.refuse(abs(values - 0.5) > 0.6, name, "give a fraction of the image, from 0 to 1.")
        for axis in (0, 1):
            negative = corners[axis + 2] < corners[axis]
            rows.refuse(negative, _CORNERS[axis + 2], f"it is below {_CORNERS[axis]}.")
        group = np.nan_to_num(rows.numbers("IsGroupOf", blank=True))
        rows.refuse(~np.isin(group, (-1, 0, 1)), "IsGroupOf", "it must be 1, 0 or -1 (unknown).")
        image, label = rows.codes("ImageID", images), rows.codes("LabelName", labels)
        parts.append((image, label, np.stack(corners, 1), group == 1))
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _labels(path: Path | None, images: dict[str, int], labels: dict[str, int]) -> VerifiedLabels:
    parts = [VerifiedLabels(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, bool))]
    for rows in read_rows(path, ("ImageID", "LabelName", "Confidence")) if path else ():
        present = rows.numbers("Confidence")
        rows.refuse(~np.isin(present, (0, 1)), "Confidence", "use the verified labels, 1 or 0.")
        image, label = rows.codes("ImageID", images), rows.codes("LabelName", labels)
        parts.append(VerifiedLabels(image, label, present == 1))
    return VerifiedLabels.concatenate(parts)


def _check_ids(ids: list[str], path: Path) -> None:
    """Spreadsheets take ids such as 0012345678901234 or 123456789012e345 for numbers."""
    official = sum(len(key) == 16 for key in ids) > len(ids) / 2
    pattern = re.compile(r"\d[.,]?\d*E[+-]\d+" + (r"|\d{1,15}" if official else ""))
    if damaged := [key for key in ids if pattern.fullmatch(key)]:
        raise InputError(
            f"{path} or its labels: a spreadsheet has turned the image ids {first_few(damaged)} "
            "into numbers. Use the original file, or import ImageID as text."
        )


def _names(path: Path) -> dict[str, str]:
    lines = read_text(path).splitlines()
    delimiter = max(",;\t", key=lambda mark: sum(mark in line for line in lines))
    rows = ([cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter))
    names = {row[0]: row[1] for row in rows if len(row) > 1 and row[0] and row[1]}
    return {key: name for key, name in names.items() if key.lower() != "labelname"}


def _parents(path: Path) -> dict[str, list[str]]:
    """Each class's superclasses. A part is not a subclass, and the root is not a class."""
    root = read_json(path, _Node, "an Open Images hierarchy")
    parents: dict[str, set[str]] = defaultdict(set)
    pending = [*root.subcategory, *root.part]
    while pending:
        node = pending.pop()
        parents.setdefault(node.label_name, set())
        for child in node.subcategory:
            parents[child.label_name].add(node.label_name)
        pending += [*node.subcategory, *node.part]
    return {key: sorted(found) for key, found in parents.items()}
