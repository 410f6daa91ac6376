"""Predicting on many images: decoding ahead, and sharing the work among processes."""

import logging
from collections.abc import Iterator

import numpy as np

from probdet.data.corruptions import Corruption
from probdet.data.sources import ImageSource
from probdet.errors import InputError
from probdet.inference.outputs import join_predictions
from probdet.inference.predictor import Predictor, PreparedImage
from probdet.inference.processes import all_gather, process_count, process_rank
from probdet.progress import progress
from probdet.structures import Predictions
from probdet.threads import WORKERS, map_ahead

logger = logging.getLogger(__name__)


def rows_of_this_process(count: int) -> np.ndarray:
    """Return this process's share of the rows 0 to `count` - 1, which is one consecutive run."""
    return np.array_split(np.arange(count), process_count())[process_rank()]


def prepared_images(
    predictor: Predictor, source: ImageSource, corruption: Corruption | None = None
) -> Iterator[PreparedImage | None]:
    """Read and resize each image while the one before it is in the network.

    Returns:
        The images in the source's order, with None and a warning for each unreadable one.
    """

    def prepare(row: int) -> PreparedImage | None:
        image_id = ids[row]
        try:
            pixels = source.read(row, predictor.backend.sixteen_bit_scaling)
            return predictor.prepare(corruption(pixels, image_id) if corruption else pixels, pixels)
        except InputError as error:
            logger.warning("Skipped: %s", error)
            return None

    ids = source.images.id.tolist()
    workers = 1 if corruption else WORKERS  # corruptions seed NumPy's global generator
    images = map_ahead(prepare, range(len(source)), workers)
    quiet = process_rank() > 0
    return iter(progress(images, "Predicting", total=len(source), unit="image", disable=quiet))


def predict_each(
    predictor: Predictor, source: ImageSource, corruption: Corruption | None = None
) -> Iterator[Predictions | None]:
    """Yield each image's predictions in the source's order, or None if it cannot be read."""
    names = zip(source.images.id.tolist(), source.images.file_name, strict=True)
    for image, name in zip(prepared_images(predictor, source, corruption), names, strict=True):
        yield None if image is None else predictor.run(image, *name)


def predict_in_memory(
    predictor: Predictor, source: ImageSource, corruption: Corruption | None = None
) -> Predictions:
    """Predict on all of `source`, which the processes share among them.

    Args:
        corruption: what to do to each image before the model sees it.

    Returns:
        On every process, the predictions for all readable images in the source's order.
    """
    results = predict_each(predictor, source[rows_of_this_process(len(source))], corruption)
    local_parts = [predictions for predictions in results if predictions is not None]
    parts = [part for share in all_gather(local_parts) for part in share]
    if not parts:
        raise nothing_read(source)
    return join_predictions(parts)


def nothing_read(source: ImageSource) -> InputError:
    """Return the error for a source of which no image could be read."""
    return InputError(f"None of the {len(source)} images in {source.folder} could be read.")
