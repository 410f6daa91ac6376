"""Ground truth in Pascal VOC's layout: Annotations/, JPEGImages/ and ImageSets/Main/."""

from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from probdet.errors import InputError, first_few
from probdet.file_kinds import GROUND_TRUTH
from probdet.files import read_text
from probdet.progress import progress
from probdet.structures import Classes, GroundTruth, Images
from probdet.structures.boxes import area

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_XML_FILES = "[!.]*.[xX][mM][lL]"


class _Object(NamedTuple):
    name: str
    box: list[float]
    difficult: bool


class _AnnotatedImage(NamedTuple):
    file_name: str
    width: float
    height: float
    objects: list[_Object]


def recognise(path: Path) -> str | None:
    """Take an XML file, or a folder or a split's list that has XML files near it, for VOC."""
    is_voc = path.suffix.lower() == ".xml" or _annotation_folder(path) is not None
    return GROUND_TRUTH if is_voc else None


def read_ground_truth(path: Path) -> GroundTruth:
    """Read the dataset's folder, a split's list in ImageSets/Main, or one XML file.

    Image ids are the XML files' stems. Category ids count from 1 in the order of the names,
    which are those of the whole dataset so that all splits agree. Coordinates stay as written.
    """
    files = [path] if path.suffix.lower() == ".xml" else _annotation_files(path)
    images = {file.stem: _annotated_image(file) for file in progress(files, "Reading", unit="file")}
    names = sorted({obj.name for image in images.values() for obj in image.objects})
    if path.suffix.lower() == ".txt":
        images = {stem: images[stem] for stem in _split(path, set(images))}
    objects = [(row, obj) for row, image in enumerate(images.values()) for obj in image.objects]
    box = np.array([obj.box for _, obj in objects]).reshape(-1, 4)
    label = {name: index for index, name in enumerate(names)}
    file_names, widths, heights, _ = zip(*images.values(), strict=True)
    return GroundTruth(
        image=np.array([index for index, _ in objects], dtype=np.int64),
        label=np.array([label[obj.name] for _, obj in objects], dtype=np.int64),
        box=box,
        area=area(box),
        crowd=np.array([obj.difficult for _, obj in objects], dtype=bool),
        images=Images.of(list(images), file_names, widths, heights),
        classes=Classes(tuple(range(1, len(names) + 1)), tuple(names)),
        source=str(path),
    )


def _annotation_folder(path: Path) -> Path | None:
    roots = [path] if path.is_dir() else list(path.absolute().parents)[:3]
    for root in roots:
        for folder in (root / "Annotations", root):
            if any(folder.glob(_XML_FILES)):
                return folder
    return None


def _annotation_files(path: Path) -> list[Path]:
    if (folder := _annotation_folder(path)) is None:
        raise InputError(
            f"{path}: found no annotations. Give a COCO .json file, an Open Images .csv file, or a "
            "VOC folder with XML files in Annotations/."
        )
    return sorted(folder.glob(_XML_FILES))


def _split(path: Path, known: set[str]) -> list[str]:
    lines = (line.strip() for line in read_text(path).splitlines())
    stems = list(dict.fromkeys(filter(None, lines)))
    if unknown := [stem for stem in stems if stem not in known]:
        raise InputError(
            f"{path}: there is no XML file for {first_few(unknown)}; list their stems."
        )
    if not stems:
        raise InputError(f"{path} lists no images.")
    return stems


def _annotated_image(file: Path) -> _AnnotatedImage:
    try:
        root = ElementTree.fromstring(file.read_bytes().lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(
            f"{file} is truncated or not valid XML ({error}); save it again."
        ) from None
    if root.tag.rpartition("}")[2] != "annotation":
        raise InputError(f"{file} is not a VOC annotation: its root is <{root.tag}>.")
    # The stem is what VOC tools go by; <filename> is often stale after a rename.
    suffix = Path(_text(root, "filename")).suffix or ".jpg"
    width, height = (_number(root, f"size/{side}", str(file), "0") for side in ("width", "height"))
    objects = [
        _object(element, f"{file}, object {number}")
        for number, element in enumerate(root.findall("{*}object"))
    ]
    return _AnnotatedImage(file.stem + suffix, width, height, objects)


def _object(element: ElementTree.Element, where: str) -> _Object:
    if not (name := _text(element, "name")):
        raise InputError(f"{where}: <name> is missing; add the class.")
    box = [_number(element, f"bndbox/{corner}", where) for corner in _CORNERS]
    if box[2] < box[0] or box[3] < box[1]:
        raise InputError(f"{where}: the box {box} has a negative size; swap min and max.")
    return _Object(name, box, _text(element, "difficult").lower() in ("1", "1.0", "true"))


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext("{*}" + path.replace("/", "/{*}")) or "").strip()


def _number(element: ElementTree.Element, path: str, where: str, default: str = "") -> float:
    text = _text(element, path) or default
    try:
        if np.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise InputError(f"{where}: <{path}> must be a number such as 12.5, but is {text!r}.")
