"""The image files of a dataset: which are sound, and copies of those that browsers cannot show."""

import hashlib
import io
import os
from dataclasses import dataclass
from pathlib import Path

import fiftyone as fo
from PIL import ExifTags, Image, ImageDraw

from probdet.data.images import image_size, read_image
from probdet.data.sources import ImageSource
from probdet.errors import InputError, first_few
from probdet.files import write_bytes
from probdet.progress import progress

_BROWSER_FORMATS = ("JPEG", "MPO", "PNG", "BMP", "WEBP", "GIF")
_CHECKSUM_BYTES = 1 << 16


@dataclass(frozen=True)
class Picture:
    """One image, as a sample shows it.

    Attributes:
        path: the image file.
        shown_path: the file that the App draws, which is `path` if a browser shows that rightly.
        size: the width and height in pixels that the boxes refer to, or (0, 0) if unknown.
        checksum: recognises the file after it has moved. It is None for a missing file.
        problem: what is wrong with the file, if anything.
    """

    path: str
    shown_path: str
    size: tuple[int, int]
    checksum: str | None
    problem: str | None = None


def checksum_of(path: str | Path) -> str | None:
    """Return a hash of a file's length and middle, or None if it cannot be read."""
    try:
        with Path(path).open("rb") as file:
            length = os.fstat(file.fileno()).st_size
            file.seek(max(0, (length - _CHECKSUM_BYTES) // 2))
            return hashlib.sha256(b"%d " % length + file.read(_CHECKSUM_BYTES)).hexdigest()[:20]
    except OSError:
        return None


def find_pictures(source: ImageSource) -> list[Picture]:
    """Look at each image's file, and write the copies that are needed and not yet there."""
    folder, images, pictures = source.folder.resolve(), source.images, []
    for row in progress(range(len(images)), "Checking images", unit="image"):
        size = int(images.width[row]), int(images.height[row])
        pictures.append(_picture(folder / images.file_name[row], size, images.ignore_exif))
    return pictures


def notes_on(pictures: list[Picture]) -> list[str]:
    """Return a note for each kind of problem, which counts and names the images that have it."""
    notes = []
    for problem in sorted({picture.problem for picture in pictures if picture.problem}):
        paths = [picture.path for picture in pictures if picture.problem == problem]
        notes.append(f"{len(paths)} of {len(pictures)} images are {problem}: {first_few(paths)}.")
    return notes


def _picture(path: Path, size: tuple[int, int], ignore_exif: bool) -> Picture:
    """Describe one file. `size` is the width and height that it is listed with, or (0, 0)."""
    checksum = checksum_of(path)
    try:
        measured = image_size(path, ignore_exif)
        with Image.open(path) as image:
            is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
            is_deep = image.format == "PNG" and "16" in str(image.tile[:1] and image.tile[0][3])
            needs_copy = image.format not in _BROWSER_FORMATS or is_deep
            if size == image.size != measured:  # the boxes are on the stored pixels
                measured, ignore_exif = size, True
            # Browsers always turn a JPEG file, but differ on other formats.
            needs_copy |= is_turned and (ignore_exif or image.format not in ("JPEG", "MPO"))
        shown_path = _copy_for_browser(path, ignore_exif) if needs_copy else path
    except InputError as error:
        if isinstance(error, OSError):  # the copy could not be written
            raise
        problem = "unreadable" if path.exists() else "missing"
        return Picture(str(path), str(_placeholder(size, problem)), size, checksum, problem)
    if all(size) and size != measured:
        return Picture(str(path), str(shown_path), size, checksum, "not of their listed size")
    return Picture(str(path), str(shown_path), measured, checksum)


def _copy_for_browser(path: Path, ignore_exif: bool) -> Path:
    """Return a file with the pixels that a detector is given: 8-bit, and turned as the boxes."""
    status = path.stat()
    version = repr((str(path), status.st_size, status.st_mtime_ns, ignore_exif))
    copy = _preview_folder() / f"{hashlib.sha256(version.encode()).hexdigest()[:20]}.png"
    if not copy.is_file():
        _write_png(Image.fromarray(read_image(path, ignore_exif=ignore_exif)), copy)
    return copy


def _placeholder(size: tuple[int, int], problem: str) -> Path:
    """Return a grey picture of the shape of `size` that names the problem."""
    shape = (480, min(max(round(480 * size[1] / size[0]), 48), 4800) if all(size) else 360)
    path = _preview_folder() / f"{problem}-{shape[1]}.png"
    if not path.is_file():
        image, middle = Image.new("L", shape, 70), (shape[0] / 2, shape[1] / 2)
        ImageDraw.Draw(image).text(middle, f"{problem} image", 255, anchor="mm", font_size=40)
        _write_png(image, path)
    return path


def _preview_folder() -> Path:
    return Path(fo.config.database_dir).absolute() / "probdet-previews"


def _write_png(image: Image.Image, path: Path) -> None:
    contents = io.BytesIO()
    image.save(contents, "PNG", compress_level=1)
    write_bytes(path, contents.getvalue())
