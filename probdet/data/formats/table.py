"""Plain CSV tables with a row for each box: file name, class and corners, and perhaps a score."""

import re
from pathlib import Path

import numpy as np

from probdet.data.formats.class_lists import find_class_list, number_classes, tidy_name
from probdet.data.formats.label_files import image_ids
from probdet.errors import InputError
from probdet.file_kinds import GROUND_TRUTH, PREDICTIONS
from probdet.files import first_text
from probdet.structures import Classes, GroundTruth, Images, Predictions
from probdet.structures.boxes import area, from_xywh
from probdet.structures.predictions import Metadata

# The usual names of each column, without case or punctuation. The first that a table has is read.
_COLUMNS = {
    "file": "filename imagename imagepath filepath imagefile imgname imgpath image file path img "
    "imageid frame",
    "class": "classname labelname categoryname class label category name classid categoryid cls",
    "x1": "xmin x1 left xtl bboxx x",
    "y1": "ymin y1 top ytl bboxy y",
    "x2": "xmax x2 right xbr",
    "y2": "ymax y2 bottom ybr",
    "box_width": "bboxwidth bboxw boxwidth w width",
    "box_height": "bboxheight bboxh boxheight h height",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
    "score": "score confidence conf probability prob",
    "crowd": "iscrowd crowd",
}
_VIEW_COLUMNS = {"object", "objectid", "polar", "azimuth"}  # of the table that `embed` reads


class _Table:
    """The rows that have a box, and all images, including those whose row has none.

    Attributes:
        files: the I file names, as written.
        size: (I, 2) widths and heights, or zeros.
        image, names, box, score, crowd: for each of the M boxes. `box` is (M, 4) corners.
    """

    def __init__(self, path: Path) -> None:
        from probdet.data.formats.csv_file import read_rows

        columns = _header(path)
        if missing := _missing(columns):
            raise InputError(f"{path} lacks a column such as {missing[0]}; add it or rename one.")
        sides = ["x2", "y2"] if "x2" in columns else ["box_width", "box_height"]
        files: dict[str, int] = {}
        names: dict[str, int] = {}
        parts, sizes = [np.zeros((0, 8))], [np.zeros((0, 3))]
        for rows in read_rows(path, list(columns.values())):
            image = rows.codes(columns["file"], files)
            name = rows.codes(columns["class"], names, blank=True)
            box = np.stack([rows.numbers(columns[key], True) for key in ("x1", "y1", *sides)], 1)
            has_box = ~np.isnan(box).all(1)
            rows.refuse(has_box & (name == names.get("", -1)), columns["class"], "fill it in.")
            for key, values in zip(("x1", "y1", *sides), box.T, strict=True):
                rows.refuse(has_box & np.isnan(values), columns[key], "it must be a number.")
            box = box if "x2" in columns else from_xywh(box)
            for axis, key in enumerate(sides):
                rows.refuse(box[:, axis + 2] < box[:, axis], columns[key], "the size is negative.")
            score, crowd, width, height = (
                rows.numbers(columns.get(key, "?"), blank=True)
                for key in ("score", "crowd", "width", "height")
            )
            if "score" in columns:
                rows.refuse(has_box & np.isnan(score), columns["score"], "it must be a number.")
            parts.append(np.c_[image, name, box, score, crowd][has_box])
            sizes.append(np.c_[image, width, height][(width > 0) & (height > 0)])
        table, sized = np.concatenate(parts), np.concatenate(sizes)
        self.files = [name.replace("\\", "/") for name in files]
        self.size = np.zeros((len(files), 2), np.int64)
        self.size[sized[:, 0].astype(int)] = sized[:, 1:].clip(max=2**31)
        self.image = table[:, 0].astype(np.int64)
        self.names = np.array(list(map(tidy_name, names)), object)[table[:, 1].astype(int)]
        self.box, self.score, self.crowd = table[:, 2:6], table[:, 6], table[:, 7] > 0
        self.relative = bool(len(table) and self.box.max() <= 1.5)

    def class_ids(self) -> np.ndarray | None:
        """Return the (M,) classes as whole numbers, if that is what all of them are."""
        if len(self.names) and all(re.fullmatch(r"\d{1,18}(\.0)?", n) for n in set(self.names)):
            return np.array([int(name.removesuffix(".0")) for name in self.names], np.int64)
        return None


def recognise(path: Path) -> str | None:
    """Take a header with a file, a class and a box for labels, or with a score for results."""
    if (file := _table_file(path)) is None or not (columns := _header(file)):
        return None
    return PREDICTIONS if "score" in columns else GROUND_TRUTH


def read_ground_truth(path: Path) -> GroundTruth:
    """Read a table without scores. Image ids are the files' stems."""
    file = _table_file(path) or path
    table = _Table(file)
    notes: tuple[str, ...] = ()
    if (ids := table.class_ids()) is not None:
        distinct, label = np.unique(ids, return_inverse=True)
        classes = Classes(tuple(distinct.tolist()), tuple(map(str, distinct)))
    else:
        classes, label, notes = number_classes(
            table.names.tolist(), table.image.tolist(), find_class_list([file.parent])
        )
    width, height = table.size.T
    gt = GroundTruth(
        image=table.image,
        label=label,
        box=table.box,
        area=area(table.box),
        crowd=table.crowd,
        images=Images.of(image_ids(table.files), table.files, width.tolist(), height.tolist()),
        classes=classes,
        relative=table.relative,
        source=str(file),
        notes=notes,
    )
    return gt.with_sizes(width, height) if table.size.all() else gt


def read_predictions(path: Path) -> Predictions:
    """Read a table with scores. Image ids are the file names, and category ids the classes."""
    file = _table_file(path) or path
    if "score" not in _header(file):
        raise InputError(
            f"{file} needs the columns filename, class, xmin, ymin, xmax, ymax and score to hold "
            "detections. If it is the ground truth, the files are in the wrong order: the ground "
            "truth comes first."
        )
    table = _Table(file)
    ids = table.class_ids()
    return Predictions(
        np.array(table.files, object)[table.image],
        table.names if ids is None else ids,
        table.score,
        table.box,
        metadata=Metadata(relative=table.relative),
        source=str(file),
    )


def _table_file(path: Path) -> Path | None:
    """Return the path itself, or the table that Roboflow puts among a split's images."""
    file = path / "_annotations.csv" if path.is_dir() else path
    return file if file.is_file() else None


def _header(path: Path) -> dict[str, str]:
    """Return the table's name for each of `_COLUMNS` that it has; none if it is no such table."""
    for line in first_text(path).lower().splitlines():
        keys = {re.sub(r"[\W_]", "", cell) for cell in re.split(r"[,;\t|]", line)}
        is_open_images = {"imageid", "labelname"} <= keys and "score" not in keys
        if is_open_images or keys & _VIEW_COLUMNS:
            return {}
        columns = {}
        for column, usual in _COLUMNS.items():
            if present := [name for name in usual.split() if name in keys]:
                columns[column] = present[0]
        if "x2" in columns or "y2" in columns:
            columns = {key: name for key, name in columns.items() if not key.startswith("box_")}
        for side in ("width", "height"):
            if side in columns and columns[side] == columns.get(f"box_{side}"):
                del columns[side]
        # A table that lacks one column is still taken, so that the error can name it.
        if len(_missing(columns)) <= (0 if keys & {"imageid", "labelname"} else 1):
            return columns
    return {}


def _missing(columns: dict[str, str]) -> list[str]:
    """Return the usual names of the necessary columns that a header lacks."""
    has_corners = "x2" in columns or "y2" in columns
    sides = ("x2", "y2") if has_corners else ("box_width", "box_height")
    needed = ("file", "class", "x1", "y1", *sides)
    return [_COLUMNS[key].split()[0] for key in needed if key not in columns]
