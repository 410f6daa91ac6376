"""COCO JSON to Parquet and back."""

import os

from probdet import file_kinds
from probdet.data.class_alignment import class_index, model_classes
from probdet.data.ground_truth import Classes, GroundTruth
from probdet.data.io import (
    prediction_format,
    read_ground_truth,
    read_predictions,
    write_predictions,
)
from probdet.data.predictions import Predictions
from probdet.files import PathLike, check_outputs


def convert(
    source: PathLike | Predictions, out: PathLike, gt: PathLike | GroundTruth | None = None
) -> Predictions:
    """Write `source` in the format of `out`. `gt` names the classes of a file that does not."""
    prediction_format(out)
    files = [f for f in (source, gt) if isinstance(f, str | os.PathLike)]
    check_outputs([(out, file_kinds.PREDICTIONS)], files)
    predictions = read_predictions(source)
    if gt is not None and predictions.metadata.classes is None:
        gt = read_ground_truth(gt)
        predictions = with_classes(predictions, model_classes(gt, predictions), gt.source)
    write_predictions(predictions, out)
    return predictions


def with_classes(predictions: Predictions, classes: Classes, owner: str) -> Predictions:
    """Predictions that name their classes, which are `owner`'s, and their kind of class vector."""
    probs = predictions.probs
    class_index(predictions, classes, owner)
    activation = None
    if probs is not None:
        activation = "softmax" if probs.shape[1] > len(classes) else "sigmoid"
    return predictions.with_metadata(classes=classes, activation=activation)
