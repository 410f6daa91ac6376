"""Boxes and corner ellipses, drawn on images."""

import io
import logging
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from probdet import file_kinds
from probdet.data import read_predictions
from probdet.data.images import ImageLike, read_image
from probdet.data.sources import locate_predictions
from probdet.errors import InputError
from probdet.files import PathLike, check_outputs, write_bytes
from probdet.progress import progress
from probdet.structures import GroundTruth, Predictions
from probdet.structures.columns import rows_by_group
from probdet.threads import map_ahead
from probdet.visualization.regions import COLOURS, corner_ellipses, shown_region

logger = logging.getLogger(__name__)

_MIN_SIDE = 512  # smaller images are enlarged, so that a sigma of a pixel shows
_CLASS_COLOURS = (*COLOURS[1:3], *COLOURS[4:7], COLOURS[3])  # those light enough for black text

_font = cache(ImageFont.load_default)


def draw(
    image: ImageLike,
    predictions: Predictions,
    true_boxes: np.ndarray | None = None,
    window: tuple[float, float, float, float] | None = None,
    side: int | None = None,
) -> Image.Image:
    """One image with all of `predictions`, and any true boxes (M, 4) in white.

    Args:
        window: corners of the part to show.
        side: the length of the result's longer side.
    """
    picture = Image.fromarray(read_image(image))
    window = window or (0, 0, *picture.size)
    size = np.subtract(window[2:], window[:2])
    scale = (side or max(_MIN_SIDE, size.max())) / size.max()
    picture = picture.resize(tuple((size * scale).round().clip(min=1).astype(int)), box=window)
    pen, width = ImageDraw.Draw(picture, "RGBA"), max(2, round(max(picture.size) / 400))
    font = _font(6 * width + 1)

    def place(points: np.ndarray) -> list[float]:
        return ((points.reshape(-1, 2) - window[:2]) * scale).clip(-1e5, 1e5).ravel().tolist()

    for box in () if true_boxes is None else true_boxes:
        pen.rectangle(place(box), outline="white", width=width)
    found = predictions[np.argsort(predictions.score)]  # the best on top
    colours = [ImageColor.getrgb(_colour(name, found)) for name in found.class_name]
    if found.covariance is not None and len(found):
        region = shown_region(found.metadata)
        ellipses = corner_ellipses(found.mean, found.covariance, region.radius)
        for pair, colour in zip(ellipses, colours, strict=True):
            for ellipse in pair:
                pen.polygon(place(ellipse), fill=(*colour, 60), outline=colour)
        _label(pen, (0, picture.height), f"ellipses: {region.name}", (255, 255, 255), font)
    review = ~found.extras.get("accepted", np.ones(len(found), bool))
    for row, (name, colour) in enumerate(zip(found.class_name, colours, strict=True)):
        x1, y1, x2, y2 = place(found.mean[row])
        pen.rectangle((x1, y1, x2, y2), outline=colour, width=width)
        text = f"{name:.40} {found.score[row]:.2f}" + " review" * bool(review[row])
        # Below the box's left end, which is clear of both ellipses.
        _label(pen, (max(x1, 0), min(y2 + 8 * width, picture.height)), text, colour, font)
    return picture


def _colour(name: str, predictions: Predictions) -> str:
    classes = predictions.metadata.classes
    index = classes.names.index(name) if classes else zlib.crc32(name.encode())
    return _CLASS_COLOURS[index % len(_CLASS_COLOURS)]


def _label(
    pen: ImageDraw.ImageDraw,
    corner: tuple[float, float],
    text: str,
    colour: tuple[int, ...],
    font: Any,
) -> None:
    text = " ".join(text.split())
    left, top, right, _ = pen.textbbox(corner, text, font, "ld")
    pen.rectangle((left, top - 2, right + 4, corner[1]), fill=(*colour, 215))
    pen.text((corner[0] + 2, corner[1]), text, "black", font, "ld")


def draw_all(
    predictions: PathLike | Predictions,
    out: PathLike,
    images: PathLike | None = None,
    gt: GroundTruth | None = None,
    score_threshold: float = 0.5,
    limit: int | None = None,
) -> tuple[int, int]:
    """Write a JPEG for each image. Returns the numbers written and skipped."""
    predictions, source, image = locate_predictions(read_predictions(predictions), gt, images)
    shown = predictions.score >= score_threshold
    predictions, rows = predictions[shown], rows_by_group(image[shown], len(source))[:limit]
    names = source.images.file_name[: len(rows)]
    paths = [Path(out) / f"{stem}{file_kinds.DRAWING_SUFFIX}" for stem in _stems(names)]
    originals = (source.folder / name for name in source.images.file_name)
    check_outputs([(path, file_kinds.DRAWING) for path in paths], originals)

    def write(job: tuple[str, Path, np.ndarray]) -> bool:
        name, path, own = job
        try:
            picture = draw(source.folder / name, predictions[own])
        except InputError as error:
            logger.warning("Skipped: %s", error)
            return False
        picture.save(encoded := io.BytesIO(), "JPEG", quality=92, subsampling=0)
        write_bytes(path, encoded.getvalue(), file_kinds.DRAWING)
        return True

    results = map_ahead(write, zip(names, paths, rows, strict=True))
    written = sum(progress(results, "Drawing", total=len(rows), unit="image"))
    return written, len(rows) - written


def _stems(names: Iterable[str]) -> Iterator[str]:
    """Distinct, and without folders: the names come from a file, and must not lead elsewhere."""
    taken = set[str]()
    for name in names:
        stem = "_".join(part for part in PurePosixPath(name).parts if part not in ("/", ".."))
        stem = stem.removesuffix(".jpg")
        while stem in taken:
            stem += f"_{len(taken)}"
        taken.add(stem)
        yield stem
