"""A rule for accepting detections, with what is guaranteed of those that it accepts."""

import textwrap
from dataclasses import replace
from typing import Literal

import numpy as np

from probdet.calibration.intervals import Intervals
from probdet.data import Metadata, Predictions
from probdet.data.columns import dense_codes
from probdet.data.stored import Stored
from probdet.errors import InputError

DEFAULT_CAP = 3

Order = Literal["score", "hardness"]


class Certificate(Stored, frozen=True, kw_only=True, tag="probdet certificate"):
    """
    Attributes:
        order, threshold: accept a score at or above, or a hardness at or below, the threshold.
        cap: the most detections that an image counts for. With `pooled`, no more are accepted.
        images: how many went into choosing the test, into the test, and into the intervals.
        statement: the guarantee in words.
    """

    statement: list[str]
    target_precision: float
    confidence: float
    order: Order
    threshold: float
    cap: int
    pooled: bool
    images: dict[str, int]
    intervals: Intervals

    def describe(self, metadata: Metadata) -> Metadata:
        self.check_model(metadata)
        claims = {"precision": self.target_precision, "coverage": self.intervals.coverage}
        record = {"certificate": {"id": self.digest, **claims}}
        return replace(metadata, applied=metadata.applied | record)

    def apply(self, predictions: Predictions) -> Predictions:
        """Adds `accepted` (false means: for review), `interval_low` and `interval_high`."""
        metadata = self.describe(predictions.metadata)
        lacks_sigma = self.intervals.scale == "sigma" and predictions.covariance is None
        if len(predictions) and (lacks_sigma or self.order not in ("score", *predictions.extras)):
            raise InputError(f"{predictions.source} lacks columns that the certificate relies on.")
        image, value = dense_codes(predictions.image_id), priority(predictions, self.order)
        accepted = value >= (self.threshold if self.order == "score" else -self.threshold)
        if self.pooled:
            accepted &= rank_in_image(image, value) < self.cap
        low, high = self.intervals(predictions, np.bincount(image, accepted)[image])
        marked = predictions.with_extras(accepted=accepted, interval_low=low, interval_high=high)
        return marked.replace(metadata=metadata)

    def __str__(self) -> str:
        return "\n\n".join(textwrap.fill(paragraph, 100) for paragraph in self.statement)


def priority(predictions: Predictions, order: Order) -> np.ndarray:
    """Higher is accepted sooner."""
    if order == "score" or not len(predictions):
        return predictions.score
    return -predictions.extras["hardness"].astype(float)


def rank_in_image(image: np.ndarray, value: np.ndarray) -> np.ndarray:
    """0 for each image's highest value, 1 for its next, and so on."""
    order = np.lexsort((-value, image))
    rank = np.empty(len(image), int)
    rank[order] = np.arange(len(image)) - image[order].searchsorted(image[order])
    return rank
