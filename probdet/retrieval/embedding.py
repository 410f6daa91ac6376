"""A learned embedding of frozen features, with one centre per class. Applying it needs no torch."""

from dataclasses import replace

import numpy as np

from probdet.data import Metadata, Predictions
from probdet.data.columns import positions
from probdet.data.objects import features_of, object_index
from probdet.data.stored import Stored
from probdet.retrieval.search import unit


def pooled(features: np.ndarray, index: np.ndarray) -> np.ndarray:
    """(objects, C): the largest value of each channel over an object's views."""
    order = np.argsort(index, kind="stable")
    return np.maximum.reduceat(features[order], np.flatnonzero(np.diff(index[order], prepend=-1)))


def normalised(features: np.ndarray) -> np.ndarray:
    """Zero mean and unit variance across channels, so that pooled and single views are alike."""
    return unit(features - features.mean(-1, keepdims=True)) * np.float32(features.shape[-1] ** 0.5)


class Embedding(Stored, frozen=True, kw_only=True, tag="probdet embedding"):
    """`model` names the feature network."""

    classes: list[str]
    weight: list[list[float]]
    bias: list[float]
    centers: list[list[float]]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """(..., C) -> (..., D)."""
        weight, bias = np.array(self.weight, np.float32), np.array(self.bias, np.float32)
        return normalised(features) @ weight.T + bias

    def describe(self, metadata: Metadata) -> Metadata:
        self.check_model(replace(metadata, model=metadata.applied.get("features", "")))
        return replace(metadata, applied=metadata.applied | {"embedding": self.digest})

    def apply(self, predictions: Predictions) -> Predictions:
        """Adds three columns, in which all views of an object get that object's values.

        `embedding`; `novelty`, the distance to the nearest centre; and `suspicion`, the distance
        to its own class's centre minus that to the nearest other, or NaN for an unknown class.
        """
        index, features = object_index(predictions), features_of(predictions)
        metadata = self.describe(predictions.metadata)
        embedded, centers = self(pooled(features, index))[index], np.array(self.centers, np.float32)
        squared = (embedded**2).sum(1)[:, None] - 2 * embedded @ centers.T + (centers**2).sum(1)
        distance = np.sqrt(squared.clip(min=0))
        label = positions(predictions.class_name, np.array(self.classes, object))
        own = label[:, None] == np.arange(len(centers))
        gap = (distance * own).sum(1) - np.where(own, np.inf, distance).min(1)
        suspicion = np.where(label >= 0, gap, np.nan)
        return predictions.replace(metadata=metadata).with_extras(
            embedding=embedded, novelty=distance.min(1), suspicion=suspicion
        )
