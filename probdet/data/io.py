"""Reading, writing and converting annotations and predictions, in any registered format."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from probdet import file_kinds
from probdet.data import formats
from probdet.errors import InputError
from probdet.files import PathLike, atomic_path, check_outputs
from probdet.progress import progress
from probdet.structures import GroundTruth, Predictions
from probdet.structures.class_alignment import model_classes, with_classes

_VALUES_PER_PART = 1 << 20  # about 5 MB, however long the class vectors and features are
_NARROW_VALUES = 32  # roughly what a detection's ids, box, score and covariance take


def existing_path(path: PathLike) -> Path:
    """Return the path as a `Path`, or raise `InputError` if nothing is there."""
    if not Path(path).exists():
        raise InputError(f"{path} does not exist; check the path.")
    return Path(path)


def read_ground_truth(
    source: PathLike | GroundTruth, masks: bool = False, **options: Any
) -> GroundTruth:
    """Read and check annotations.

    Args:
        source: COCO (.json), Open Images (.csv, or their folder) or VOC (a folder, .txt or .xml).
            Ground truth that is already in memory is returned as it is.
        masks: whether to keep COCO's segmentations too.
        options: options of the format; other formats ignore them. Open Images takes the files
            `labels`, `class_names` and `hierarchy`, where they are not beside the boxes.

    Returns:
        One row for each of the M objects, with (M, 4) corners.

    Example:
        >>> gt = read_ground_truth("instances_val2017.json")  # doctest: +SKIP
        >>> len(gt.images), len(gt.classes)  # doctest: +SKIP
        (5000, 80)
    """
    if isinstance(source, GroundTruth):
        return source
    return formats.read(existing_path(source), file_kinds.GROUND_TRUTH, {"masks": masks, **options})


def read_predictions(source: PathLike | Predictions, **options: Any) -> Predictions:
    """Read and check detections.

    Args:
        source: a COCO result list (.json) or a Parquet file. Predictions that are already in
            memory are returned as they are.
        options: options of the format; other formats ignore them.

    Returns:
        One row for each of the N detections, with (N, 4) corners in pixels.

    Example:
        >>> predictions = read_predictions("results.json")  # doctest: +SKIP
        >>> confident = predictions[predictions.score > 0.5]  # doctest: +SKIP
    """
    if isinstance(source, Predictions):
        return source
    return formats.read(existing_path(source), file_kinds.PREDICTIONS, options)


def prediction_format(path: PathLike) -> ModuleType:
    """Return the module that would write predictions to `path`, or refuse its extension."""
    return formats.prediction_writer(Path(path))


def write_predictions(predictions: Predictions | Iterable[Predictions], path: PathLike) -> None:
    """Write predictions to a file, which appears whole or not at all.

    Args:
        predictions: the detections, or a stream of parts of which the first gives the metadata.
        path: a name that ends in .json or .parquet. It replaces only an earlier prediction file.

    Example:
        >>> write_predictions(predictions, "results.parquet")  # doctest: +SKIP
    """
    writer = prediction_format(path)
    parts = _in_parts(predictions) if isinstance(predictions, Predictions) else predictions
    with atomic_path(path, file_kinds.PREDICTIONS) as temporary:
        writer.write_predictions(parts, temporary)


def _in_parts(predictions: Predictions) -> Iterator[Predictions]:
    """Yield slices of a bounded size. There is always one, which carries the metadata."""
    wide_columns = (predictions.probs, *predictions.extras.values())
    wide_values = sum(column[:1].size for column in wide_columns if column is not None)
    step = max(_VALUES_PER_PART // (_NARROW_VALUES + wide_values), 1)
    for start in progress(range(0, max(len(predictions), 1), step), "Writing", unit="block"):
        yield predictions[start : start + step]


def convert(
    source: PathLike | Predictions, out: PathLike, gt: PathLike | GroundTruth | None = None
) -> Predictions:
    """Write predictions in another format.

    Args:
        source: the predictions, or their file.
        out: the new file, whose extension gives the format.
        gt: annotations that name the classes, for predictions that do not.

    Returns:
        The predictions as they were written.

    Example:
        >>> convert("results.json", "results.parquet", gt="val.json")  # doctest: +SKIP
    """
    prediction_format(out)
    inputs = [given for given in (source, gt) if isinstance(given, str | os.PathLike)]
    check_outputs([(out, file_kinds.PREDICTIONS)], inputs)
    predictions = read_predictions(source)
    if gt is not None and predictions.metadata.classes is None:
        gt = read_ground_truth(gt)
        predictions = with_classes(predictions, model_classes(gt, predictions), gt.source)
    write_predictions(predictions, out)
    return predictions
