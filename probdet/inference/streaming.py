"""Predicting on many images: decoding ahead, and sharing the work among processes."""

import logging
from collections.abc import Iterator
from itertools import repeat

import numpy as np

from probdet.data.corruptions import Corruption
from probdet.data.sources import ImageSource
from probdet.data.video import VideoSource
from probdet.errors import InputError
from probdet.inference.outputs import join_predictions
from probdet.inference.predictor import Predictor, PreparedImage
from probdet.inference.processes import all_gather, process_count, process_rank
from probdet.progress import progress
from probdet.structures import Predictions
from probdet.threads import WORKERS, map_ahead

logger = logging.getLogger(__name__)

Frame = np.ndarray | InputError  # a video's pixels, or why they cannot be read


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

    def prepare(item: tuple[int, Frame | None]) -> PreparedImage | None:
        row, frame = item
        try:
            if isinstance(frame, InputError):
                raise frame
            pixels = source.read(row, scaling) if frame is None else frame
            return predictor.prepare(corruption(pixels, ids[row]) if corruption else pixels, pixels)
        except InputError as error:
            logger.warning("Skipped: %s", error)
            return None

    ids, scaling = source.images.id.tolist(), predictor.backend.sixteen_bit_scaling
    workers = 1 if corruption else WORKERS  # corruptions seed NumPy's global generator
    # Image files are decoded by the workers, but a video can only be decoded in order.
    frames = source.decode() if isinstance(source, VideoSource) else repeat(None, len(source))
    images = map_ahead(prepare, enumerate(frames), workers)
    quiet = process_rank() > 0
    return iter(progress(images, "Predicting", total=len(source), unit="image", disable=quiet))


def predict_each(
    predictor: Predictor, source: ImageSource, corruption: Corruption | None = None
) -> Iterator[Predictions | None]:
    """Yield each image's predictions in the source's order, or None if it cannot be read."""
    names = zip(source.images.id.tolist(), source.images.file_name, strict=True)
    frames = source.frames() if isinstance(source, VideoSource) else [None] * len(source)
    images = prepared_images(predictor, source, corruption)
    for image, name, frame in zip(images, names, frames, strict=True):
        if image is None:
            yield None
            continue
        predictions = predictor.run(image, *name)
        yield predictions if frame is None else _with_frame(predictions, *frame)


def _with_frame(predictions: Predictions, video: str, number: int) -> Predictions:
    count = len(predictions)
    return predictions.with_extras(
        sequence=np.full(count, video, object), frame=np.full(count, number, np.int64)
    )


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
