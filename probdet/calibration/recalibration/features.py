"""What a prediction file says about each detection, beyond its score. N detections."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from probdet.structures import Predictions
from probdet.structures.boxes import area, intersection
from probdet.structures.columns import dense_codes
from probdet.structures.overlaps import nearby_pairs

_MIN_VARIANCE = 1e-4  # square pixels


def logit(p: np.ndarray) -> np.ndarray:
    p = p.clip(1e-15, 1 - 1e-15)
    return np.log(p) - np.log1p(-p)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x.clip(-700, 700)))


class Neighbours(NamedTuple):
    """From the overlapping detections of the same class, each weighted by IoU times score."""

    weight: np.ndarray  # (N,) the sum of the weights
    disagreement: np.ndarray  # (N, 4) mean distance to their edges, in pixels
    rival: np.ndarray  # (N,) the largest weight among those with a higher score
    enclosed: np.ndarray  # (N,) the largest share of this box inside one, times its score
    enclosing: np.ndarray  # (N,) the largest share of one inside this box, times its score


@dataclass(frozen=True)
class Features:
    predictions: Predictions

    @cached_property
    def confidence(self) -> np.ndarray:
        return logit(self.predictions.score).clip(-8, 8) / 4

    @cached_property
    def log_size(self) -> np.ndarray:
        """(N, 2) of width and height, against 64 px."""
        mean = self.predictions.mean
        return np.log((mean[:, 2:] - mean[:, :2]).clip(min=1) / 64)

    @cached_property
    def log_sigma(self) -> np.ndarray:
        """(N, 4)."""
        assert self.predictions.covariance is not None
        return np.log(self.predictions.covariance.diagonal(0, 1, 2).clip(min=_MIN_VARIANCE)) / 2

    @cached_property
    def neighbours(self) -> Neighbours:
        p = self.predictions
        image, label = (dense_codes(column) for column in (p.image_id, p.category_id))
        group = dense_codes(image * (label.max(initial=0) + 1) + label)
        size, result = area(p.mean).clip(min=1e-9), np.zeros((len(p), 8))
        for i, j in nearby_pairs(p.mean, group, p.mean, group):
            ours, theirs = p.mean.take(i, 0), p.mean.take(j, 0)
            shared = intersection(ours, theirs)
            real = np.flatnonzero((shared > 0) & (i != j))
            i, j, shared, distance = i[real], j[real], shared[real], abs(ours[real] - theirs[real])
            weight = shared / (size[i] + size[j] - shared) * p.score[j]
            starts, scored = np.flatnonzero(np.diff(i, prepend=-1)), shared * p.score[j]
            sums = np.column_stack([weight, distance * weight[:, None]])
            peaks = np.column_stack(
                [weight * (p.score[j] > p.score[i]), scored / size[i], scored / size[j]]
            )
            result[i[starts], :5] = np.add.reduceat(sums, starts)
            result[i[starts], 5:] = np.maximum.reduceat(peaks, starts)
        return Neighbours(result[:, 0], result[:, 1:5] / (result[:, :1] + 0.05), *result[:, 5:].T)
