"""The columns of a prediction file, which COCO JSON and Parquet share.

On disk a box is (x, y, w, h) and covariances are over those four.
"""

import numpy as np

from probdet.distributions.moments import CORNERS_FROM_XYWH, XYWH_FROM_CORNERS, transform_covariance
from probdet.file_kinds import PREDICTION_COLUMNS
from probdet.structures import Metadata, Predictions
from probdet.structures.boxes import from_xywh, to_xywh
from probdet.structures.predictions import COVARIANCE_SUFFIX
from probdet.structures.validation import check_predictions

Records = dict[str, np.ndarray]

ID_COLUMNS = ("image_id", "category_id")
REQUIRED = PREDICTION_COLUMNS
METADATA_KEY = "probdet"


def named_columns(predictions: Predictions) -> Records:
    """Return the columns as they are in memory, under the names that a file gives them."""
    columns = {
        "image_id": predictions.image_id,
        "category_id": predictions.category_id,
        "bbox": predictions.mean,
        "score": predictions.score,
        "cls_prob": predictions.probs,
        "bbox_covar": predictions.covariance,
        **predictions.extras,
    }
    return {name: column for name, column in columns.items() if column is not None}


def to_records(predictions: Predictions) -> Records:
    """Return the columns as a file holds them, with boxes and covariances over (x, y, w, h)."""
    columns = named_columns(predictions) | {"bbox": to_xywh(predictions.mean)}
    return _map_covariances(columns, XYWH_FROM_CORNERS)


def from_records(records: Records, metadata: Metadata, source: str, first: int) -> Predictions:
    """Return checked predictions, in corners, from the file's records from number `first` on."""
    columns = _map_covariances(records, CORNERS_FROM_XYWH)
    probs = columns.pop("cls_prob", None)
    predictions = Predictions(
        image_id=columns.pop("image_id"),
        category_id=columns.pop("category_id"),
        score=columns.pop("score").astype(np.float64, copy=False),
        mean=from_xywh(columns.pop("bbox")),
        covariance=columns.pop("bbox_covar", None),
        probs=None if probs is None else probs.astype(np.float32, copy=False),
        extras=columns,
        metadata=metadata,
        source=source,
        read_as="xywh",
    )
    check_predictions(predictions, first)
    return predictions


def empty_predictions(metadata: Metadata, source: str) -> Predictions:
    """Return predictions with this metadata and no detections."""
    ids = np.zeros(0, np.int64)
    return Predictions(ids, ids, np.zeros(0), np.zeros((0, 4)), metadata=metadata, source=source)


@np.errstate(invalid="ignore")  # infinities are reported by the checks
def _map_covariances(columns: Records, matrix: np.ndarray) -> Records:
    return {
        name: transform_covariance(column.astype(np.float64, copy=False), matrix)
        if name.endswith(COVARIANCE_SUFFIX)
        else column
        for name, column in columns.items()
    }
