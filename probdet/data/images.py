"""Finding and decoding image files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from probdet.errors import InputError, first_few
from probdet.files import PathLike
from probdet.progress import progress
from probdet.structures import Images

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")  # not EPS, which is a program
_DECODE_ERRORS = (OSError, ValueError, SyntaxError)

ImageLike = PathLike | Image.Image | np.ndarray


def read_image(source: ImageLike, size: tuple[int, int] = (0, 0)) -> np.ndarray:
    """Decode an image, and turn it as its EXIF tag says.

    Args:
        source: a file, a Pillow image, or an RGB or grey array of uint8 or uint16.
        size: the (width, height) that annotations gave, if any. A file of another size is refused.

    Returns:
        (H, W, 3) uint8 RGB pixels.
    """
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Image.Image):
        return _to_rgb(ImageOps.exif_transpose(source))
    with _opened(source) as image:
        pixels = _to_rgb(ImageOps.exif_transpose(image))
    if all(size) and pixels.shape[1::-1] != size:
        raise InputError(
            f"{source} is {pixels.shape[1]}x{pixels.shape[0]} after EXIF rotation, but its "
            f"annotations say {size[0]}x{size[1]}. Correct one of them."
        )
    return pixels


@contextmanager
def _opened(path: PathLike) -> Iterator[Image.Image]:
    """Open an image file, and turn a failure to decode it in the block into an `InputError`."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except Image.DecompressionBombError:
        raise InputError(
            f"{path} has more than the limit of 179 million pixels; scale it down or cut it into "
            "tiles."
        ) from None
    except _DECODE_ERRORS as error:
        raise InputError(f"{path} cannot be read as an image ({error}).") from None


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
    """Return (width, height) as `read_image` would give them, from the file's header."""
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size


def list_images(folder: Path) -> list[Path]:
    """Return the image files in and below `folder`, sorted, apart from hidden ones."""

    def is_hidden(file: Path) -> bool:
        return any(part.startswith(".") for part in file.relative_to(folder).parts)

    files = (file for file in folder.rglob("*") if file.suffix.lower() in SUFFIXES)
    return sorted(file for file in files if not is_hidden(file))


def image_folder(
    images: Images, listed_in: str, given: PathLike | None = None, option: str = "`images`"
) -> Path:
    """Find the folder that holds a dataset's images.

    Args:
        images: the images, of which about 50 are looked for.
        listed_in: the file that lists them, near which the search starts.
        given: the folder that the user named, if any. No other is then tried.
        option: how the user names that folder, for messages.

    Returns:
        The folder to which the file names are relative.
    """
    samples = images.file_name[:: max(1, len(images) // 50)].tolist()
    for candidates in [[Path(given)]] if given else _surroundings(Path(listed_in).resolve()):
        folders = [
            folder
            for folder in candidates
            if not samples or any((folder / name).is_file() for name in samples)
        ]
        if len(folders) > 1:
            raise InputError(
                f"{listed_in}: {first_few(map(str, folders))} each hold files named as its images. "
                f"Give the right folder with {option}."
            )
        if folders:
            return folders[0]
    raise InputError(
        f"{listed_in}: its images ({first_few(samples, 2)}) are not "
        f"{f'in {given}' if given else 'near it'}. Give their folder with {option}."
    )


def _surroundings(source: Path) -> Iterator[list[Path]]:
    """Yield groups of folders that are equally near to `source`, the nearest first."""
    here = source if source.is_dir() else source.parent
    for root in (here, here.parent.parent if here.parent.name == "ImageSets" else here.parent):
        yield [root]
        yield sorted({sub.resolve() for sub in (*root.glob("*/"), *root.glob("images/*/"))})


def with_measured_sizes(images: Images, folder: Path, wanted: np.ndarray) -> Images:
    """Return `images` with unknown sizes read from the files, where the mask `wanted` is true."""
    width, height = images.width.copy(), images.height.copy()
    for row in progress(np.flatnonzero(wanted & (width * height == 0)), "Measuring", unit="image"):
        width[row], height[row] = image_size(folder / images.file_name[row])
    return images.replace(width=width, height=height)
