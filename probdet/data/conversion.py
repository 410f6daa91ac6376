"""COCO JSON to Parquet and back."""

from probdet.data.class_alignment import class_index, model_classes
from probdet.data.ground_truth import GroundTruth
from probdet.data.io import (
    prediction_format,
    read_ground_truth,
    read_predictions,
    write_predictions,
)
from probdet.data.predictions import Predictions
from probdet.files import PathLike


def convert(
    source: PathLike | Predictions, out: PathLike, gt: PathLike | GroundTruth | None = None
) -> Predictions:
    """Write `source` in the format of `out`. `gt` names the classes of a file that does not."""
    prediction_format(out)
    predictions = read_predictions(source)
    if gt is not None and predictions.metadata.classes is None:
        predictions = with_classes(predictions, read_ground_truth(gt))
    write_predictions(predictions, out)
    return predictions


def with_classes(predictions: Predictions, gt: GroundTruth) -> Predictions:
    """Predictions that name their classes and their kind of class vector."""
    classes, probs = model_classes(gt, predictions), predictions.probs
    class_index(predictions, classes, gt.source)
    activation = (
        None if probs is None else "softmax" if probs.shape[1] > len(classes) else "sigmoid"
    )
    return predictions.with_metadata(classes=classes, activation=activation)
