"""Finding objects like a given one, by the cosine between their vectors."""

import numpy as np

from probdet.data import Predictions
from probdet.data.columns import dense_codes
from probdet.data.objects import features_of, object_index
from probdet.errors import InputError

_QUERIES_PER_BLOCK = 256


def unit(vectors: np.ndarray) -> np.ndarray:
    vectors = np.asarray(vectors, np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


class Index:
    """Over the `embedding` column, or else the raw `feature`. Each object appears once."""

    def __init__(self, objects: Predictions) -> None:
        self.objects, self._object = objects, object_index(objects)
        self._vectors = unit(
            objects.extras["embedding"] if "embedding" in objects.extras else features_of(objects)
        )
        self._count = self._object.max(initial=-1) + 1

    def like_row(self, row: int, count: int = 10) -> tuple[np.ndarray, np.ndarray]:
        """As `like`, for one of the index's own rows. Its own object is left out."""
        if not 0 <= row < len(self._vectors):
            raise InputError(
                f"{self.objects.source} has rows 0 to {len(self._vectors) - 1}, not {row}."
            )
        rows, similarity = self.like(self._vectors[row], count + 1)
        others = np.flatnonzero(self._object[rows] != self._object[row])[:count]
        return rows[others], similarity[others]

    def like(self, vector: np.ndarray, count: int = 10) -> tuple[np.ndarray, np.ndarray]:
        """The most similar objects' best rows, and their cosines."""
        similarity = self._vectors @ unit(vector)
        best = np.full(self._count, -np.inf, np.float32)
        np.maximum.at(best, self._object, similarity)
        row = np.empty(self._count, int)
        peaks = np.flatnonzero(similarity == best[self._object])[::-1]
        row[self._object[peaks]] = peaks
        top = np.arange(self._count)
        if count < self._count:
            top = np.argpartition(-best, count)[:count]
        top = top[np.argsort(-best[top], kind="stable")]
        return row[top], best[top]


def mean_average_precision(vectors: np.ndarray, label: np.ndarray, *same: np.ndarray) -> float:
    """Each row as a query for its class. Hits that share its value in any of `same`, such as its
    image or its object, are left out."""
    vectors, scores = unit(vectors), []
    keys = [np.arange(len(label)), *map(dense_codes, same)]
    for start in range(0, len(label), _QUERIES_PER_BLOCK):
        block = slice(start, start + _QUERIES_PER_BLOCK)
        allowed = np.all([key[block, None] != key for key in keys], 0)
        order = np.argsort(np.where(allowed, -vectors[block] @ vectors.T, np.inf), 1)
        hit = np.take_along_axis(allowed & (label[block, None] == label), order, 1)
        hit = hit[hit.any(1)]
        scores.extend((hit * hit.cumsum(1) / np.arange(1, len(label) + 1)).sum(1) / hit.sum(1))
    return float(np.mean(scores)) if scores else np.nan
