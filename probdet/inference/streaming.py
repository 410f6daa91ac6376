"""Predicting on many images: decoding ahead, and sharing the work among processes."""

import logging
from collections.abc import Iterator

import numpy as np
from detectron2.utils import comm

from probdet.data.corruptions import Corruption
from probdet.data.images import read_image
from probdet.data.sources import ImageSource
from probdet.errors import InputError
from probdet.inference.outputs import join_predictions
from probdet.inference.predictor import Predictor, Prepared
from probdet.progress import progress
from probdet.structures import Predictions
from probdet.structures.columns import Id
from probdet.threads import WORKERS, map_ahead

logger = logging.getLogger(__name__)


def rows_of_this_process(count: int) -> np.ndarray:
    """This process's run of the rows."""
    return np.array_split(np.arange(count), comm.get_world_size())[comm.get_rank()]


def prepared_images(
    predictor: Predictor, source: ImageSource, corruption: Corruption | None = None
) -> Iterator[Prepared | None]:
    """Each image, decoded while the one before is in the network. None for an unreadable one."""

    def prepare(row: tuple[Id, str, int, int]) -> Prepared | None:
        image_id, name, width, height = row
        try:
            pixels = read_image(source.folder / name, (width, height))
            return predictor.prepare(corruption(pixels, image_id) if corruption else pixels, pixels)
        except InputError as error:
            logger.warning("Skipped: %s", error)
            return None

    rows = zip(*source.images.to_lists().values(), strict=True)
    images = map_ahead(prepare, rows, 1 if corruption else WORKERS)  # those seed global state
    quiet = comm.get_rank() > 0
    return iter(progress(images, "Predicting", total=len(source), unit="image", disable=quiet))


def predict_each(
    predictor: Predictor, source: ImageSource, corruption: Corruption | None = None
) -> Iterator[Predictions | None]:
    names = zip(source.images.id.tolist(), source.images.file_name, strict=True)
    for image, name in zip(prepared_images(predictor, source, corruption), names, strict=True):
        yield None if image is None else predictor.run(image, *name)


def predict_in_memory(
    predictor: Predictor, source: ImageSource, corruption: Corruption | None = None
) -> Predictions:
    """All processes share the images, and each gets the whole result in the source's order."""
    results = predict_each(predictor, source[rows_of_this_process(len(source))], corruption)
    mine = [found for found in results if found is not None]
    parts = [part for share in comm.all_gather(mine) for part in share]
    if not parts:
        raise nothing_read(source)
    return join_predictions(parts)


def nothing_read(source: ImageSource) -> InputError:
    return InputError(f"None of the {len(source)} images in {source.folder} could be read.")
