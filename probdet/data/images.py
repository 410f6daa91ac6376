"""Finding and decoding image files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from probdet.errors import InputError, first_few
from probdet.files import PathLike
from probdet.progress import progress
from probdet.structures import Images

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")  # not EPS, which is a program
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)

ImageLike = PathLike | Image.Image | np.ndarray


def read_image(source: ImageLike, size: tuple[int, int] = (0, 0)) -> np.ndarray:
    """(H, W, 3) uint8 RGB, turned as its EXIF tag says. Arrays are taken to be RGB or grey.

    `size` is the (width, height) that annotations gave, if any; another size is refused.
    """
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Image.Image):
        return _to_rgb(ImageOps.exif_transpose(source))
    try:
        with Image.open(source, formats=_FORMATS) as image:
            pixels = _to_rgb(ImageOps.exif_transpose(image))
    except _DECODE_ERRORS as error:
        raise InputError(f"{source} cannot be read as an image ({error}).") from None
    if all(size) and pixels.shape[1::-1] != size:
        raise InputError(
            f"{source} is {pixels.shape[1]}x{pixels.shape[0]} after EXIF rotation, but its "
            f"annotations say {size[0]}x{size[1]}. Correct one of them."
        )
    return pixels


def _from_array(pixels: np.ndarray) -> np.ndarray:
    shaped = pixels.ndim in (2, 3) and pixels.shape[2:] in ((), (1,), (3,), (4,)) and pixels.size
    if not shaped or pixels.dtype not in (np.uint8, np.uint16):
        raise InputError(
            f"An image must be a uint8 or uint16 array of shape (H, W) or (H, W, 3), "
            f"not {pixels.dtype} of shape {pixels.shape}."
        )
    if pixels.dtype == np.uint16:
        pixels = np.rint(pixels / 257).astype(np.uint8)
    if pixels.shape[2:] == (3,):
        return pixels
    return _to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def _to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        raise InputError("it has floating-point pixels of unknown range; save it in 8 or 16 bits")
    if image.mode.startswith("I"):  # `convert` would clip 16 bits instead of scaling them
        return _from_array(np.asarray(image).clip(0, 65535).astype(np.uint16))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def image_size(path: Path) -> tuple[int, int]:
    """(width, height) as `read_image` would give them, from the file's header."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            turned = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
            return (image.height, image.width) if turned else image.size
    except _DECODE_ERRORS as error:
        raise InputError(f"{path} cannot be read as an image ({error}).") from None


def list_images(folder: Path) -> list[Path]:
    """The image files in and below `folder`, apart from hidden ones."""
    files = (file for file in folder.rglob("*") if file.suffix.lower() in SUFFIXES)
    visible = (f for f in files if not any(p[0] == "." for p in f.relative_to(folder).parts))
    return sorted(visible)


def image_folder(
    images: Images, listed_in: str, given: PathLike | None = None, option: str = "--images"
) -> Path:
    """The folder that holds `images`: the given one, or the nearest to the file that lists them."""
    samples = images.file_name[:: max(1, len(images) // 50)].tolist()
    for ring in [[Path(given)]] if given else _surroundings(Path(listed_in).resolve()):
        found = [f for f in ring if not samples or any((f / n).is_file() for n in samples)]
        if len(found) > 1:
            raise InputError(
                f"{listed_in}: {first_few(map(str, found))} each hold files named as its images. "
                f"Give the right folder with {option}."
            )
        if found:
            return found[0]
    raise InputError(
        f"{listed_in}: its images ({first_few(samples, 2)}) are not "
        f"{f'in {given}' if given else 'near it'}. Give their folder with {option}."
    )


def _surroundings(source: Path) -> Iterator[list[Path]]:
    here = source if source.is_dir() else source.parent
    for root in (here, here.parent.parent if here.parent.name == "ImageSets" else here.parent):
        yield [root]
        yield sorted({sub.resolve() for sub in (*root.glob("*/"), *root.glob("images/*/"))})


def with_measured_sizes(images: Images, folder: Path, wanted: np.ndarray) -> Images:
    """With unknown sizes filled in from the files, where the mask `wanted` is true."""
    width, height = images.width.copy(), images.height.copy()
    for row in progress(np.flatnonzero(wanted & (width * height == 0)), "Measuring", unit="image"):
        width[row], height[row] = image_size(folder / images.file_name[row])
    return images.replace(width=width, height=height)
