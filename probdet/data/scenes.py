"""Generated scenes whose box noise is known, and visible in the image.

Each edge of a coloured tile is blurred, and hidden in haze, by its own amount. The annotated edge
is the true one plus Gaussian noise whose sigma is in proportion to that amount.
"""

import io
import math
from pathlib import Path

import numpy as np
from PIL import Image

from probdet.data.formats import coco
from probdet.files import write_bytes
from probdet.structures import Classes, GroundTruth, Images
from probdet.structures.boxes import area, intersection

SIDE = 128
CLASSES = Classes((1, 2, 3), ("red", "green", "blue"))
SPLITS = {"scenes_train": (3000, 0), "scenes_val": (300, 1), "scenes_test": (300, 2)}  # size, seed

_COLOURS = np.array([[225, 85, 70], [80, 200, 110], [85, 135, 240]])
_HAZE = 235
_MIN_SIGMA, _MAX_SIGMA = 0.5, 3.0  # pixels


def write_scenes(folder: Path, count: int, seed: int) -> Path:
    """Write images, and a COCO file whose annotations also hold each edge's true `sigma`.

    Args:
        folder: where both go.
        count: the number of images.
        seed: the seed, which gives the same scenes on every run.

    Returns:
        The path of the annotation file.
    """
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"{folder.name}_{index:05}.png" for index in range(count)]  # no two splits share one
    objects = []
    for index, name in enumerate(names):
        box = _layout(rng)
        label = rng.integers(len(CLASSES), size=len(box))
        sigma = np.exp(rng.uniform(math.log(_MIN_SIGMA), math.log(_MAX_SIGMA), box.shape))
        picture, encoded = Image.fromarray(_render(rng, box, label, sigma)), io.BytesIO()
        picture.save(encoded, "PNG", compress_level=1)
        write_bytes(folder / name, encoded.getvalue())
        objects.append((np.full(len(box), index), label, rng.normal(box, sigma), sigma))
    image, label, box, sigma = (np.concatenate(column) for column in zip(*objects, strict=True))
    images = Images.of(list(range(count)), names, [SIDE] * count, [SIDE] * count)
    gt = GroundTruth(image, label, box, area(box), np.zeros(len(box), bool), images, CLASSES)
    coco.write(gt, folder / "annotations.json", sigma=sigma)
    return folder / "annotations.json"


def _layout(rng: np.random.Generator) -> np.ndarray:
    """Return the corners of a few boxes that keep clear of each other and of the border."""
    size = rng.uniform(24, 44, (20, 2))
    corner = rng.uniform(7, SIDE - 7 - size)
    placed = np.zeros((0, 4))
    for box in np.hstack([corner, corner + size]):
        if not intersection(box + [-5, -5, 5, 5], placed).any():
            placed = np.vstack([placed, box])
    return placed


def _render(
    rng: np.random.Generator, boxes: np.ndarray, labels: np.ndarray, sigmas: np.ndarray
) -> np.ndarray:
    """Return (128, 128, 3) uint8 RGB pixels of tiles whose edges are blurred by `sigmas`."""
    centres = np.arange(SIDE) + 0.5
    canvas = np.full((SIDE, SIDE, 3), rng.uniform(25, 60, 3), np.float32)
    for box, label, sigma in zip(boxes, labels, sigmas, strict=True):
        inward = (centres - box[:, None]) * [[1], [1], [-1], [-1]]
        left, top, right, bottom = (1 + np.tanh(inward / (1.5 * sigma[:, None]))) / 2
        cover = np.outer(top * bottom, left * right)[..., None].astype(np.float32)
        canvas += cover * ((_COLOURS[label] + rng.uniform(-20, 15, 3)).astype(np.float32) - canvas)
        across = np.exp(-((inward / (1.5 * sigma[:, None])) ** 2) / 2) * sigma[:, None] / _MAX_SIGMA
        sides = (
            np.outer(top * bottom, across[0] + across[2]),
            np.outer(across[1] + across[3], left * right),
        )
        canvas += np.maximum(*sides)[..., None].astype(np.float32) * (_HAZE - canvas)
    grain = rng.integers(-4, 5, (SIDE, SIDE, 1), dtype=np.int8)
    return (canvas + grain).clip(0, 255).astype(np.uint8)
