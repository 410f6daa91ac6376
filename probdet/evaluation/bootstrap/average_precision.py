"""Average precision under resampling. Matching does not change with the weights, so is done once.

Precision can peak only where a run of hits ends, so the curves are drawn through those alone.
Shapes: I images, B resamples, K classes, T IoU thresholds, R ranked detections.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from probdet.distributions.arrays import row_blocks
from probdet.evaluation.bootstrap.running_sums import (
    STRETCH,
    LongRunningSums,
    RunningSums,
    accumulate_in_place,
    narrowed,
)
from probdet.evaluation.metrics.coco_ap import COCO_RECALLS
from probdet.structures import AlignedDetections, GroundTruth
from probdet.structures.columns import Columns, concatenated_ranges, rows_by_group
from probdet.structures.ordering import sort_order
from probdet.threads import map_on_cores

# Some of COCO's recalls, such as 0.35, are rounded up, so that just 7 in 20 does not reach them.
_IS_ROUNDED_UP = np.arange(101) / 100 < COCO_RECALLS
_RESAMPLES_PER_TASK = 16, 125  # at least and at most, and between them by memory
_SUMS_PER_TASK = 1 << 24
_PEAKS_PER_BUNDLE = 2048  # whose values in those resamples stay in the processor's cache


@dataclass(frozen=True, eq=False)
class _Points(Columns):
    """Places on the curves, by how much of three lists comes before them.

    Attributes:
        hits, ignored: how many of all curves' hits, and of their ignored detections.
        ranked: an index into the places that matter among the ranked detections.
    """

    hits: np.ndarray
    ignored: np.ndarray
    ranked: np.ndarray


class AveragePrecision:
    """AP at some IoU thresholds. It maps image weights (I, B) to values (T, B).

    Args:
        ranked: (R,) the rows of the `detections` that count, by class and by descending score.
        objects: the objects to be found.
        not_ignored, correct: (T, N) masks over the detections.
        sampled: read precision at COCO's 101 recalls, not at all of them.
    """

    def __init__(
        self,
        detections: AlignedDetections,
        ranked: np.ndarray,
        objects: GroundTruth,
        not_ignored: np.ndarray,
        correct: np.ndarray,
        sampled: bool,
    ) -> None:
        self._thresholds, self._sampled = len(correct), sampled
        classes = np.arange(len(objects.classes) + 1)
        objects = objects[sort_order(objects.label)]
        self._objects = LongRunningSums(objects.image, objects.label.searchsorted(classes))

        ranked = ranked[not_ignored.any(0)[ranked]]
        image, label = detections.image[ranked], detections.label[ranked]
        class_start = label.searchsorted(classes)
        # A curve is a threshold and a class. These count through all curves, laid end to end.
        starts = (np.arange(len(correct))[:, None] * len(ranked) + class_start[:-1]).ravel()
        hits = np.flatnonzero(correct.take(ranked, 1))
        ignored = np.flatnonzero(~not_ignored.take(ranked, 1))
        curve, ignored_before = starts.searchsorted(hits, "right") - 1, ignored.searchsorted(hits)
        is_followed_by_hit = np.diff(hits - ignored_before, append=-1) == 1
        peak = np.flatnonzero(~is_followed_by_hit | (np.diff(curve, append=-1) != 0))

        # Most detections are false positives at every threshold, so the weight of all that rank
        # before a place is summed once. Each threshold then takes away the few that it ignores.
        matters, after_peak = np.zeros(len(ranked) + 1, bool), hits[peak] % len(ranked) + 1
        matters[after_peak] = matters[class_start] = True
        index = np.cumsum(matters) - 1
        self._ranked = LongRunningSums(image, np.flatnonzero(matters))
        self._ignored = LongRunningSums(image[ignored % len(ranked)], np.arange(len(ignored) + 1))
        sums = index[-1] + 1 + len(ignored)
        self._task_size = int(np.clip(_SUMS_PER_TASK // sums, *_RESAMPLES_PER_TASK))

        peaks = _Points(peak + 1, ignored_before[peak], index[after_peak])
        origins = _Points(
            hits.searchsorted(starts),
            ignored.searchsorted(starts),
            np.tile(index[class_start[:-1]], len(correct)),
        )
        hit_image, lengths = image[hits % len(ranked)], np.bincount(curve[peak])
        first_peak = np.cumsum(lengths) - lengths
        self._bundles = []
        for curves in _of_similar_length(lengths):
            rows = _laid_out(first_peak[curves], lengths[curves])
            self._bundles.append(_Bundle(curves, origins[curves], peaks[rows], hit_image))

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        tasks = [weights[:, some] for some in row_blocks(weights.shape[1], self._task_size)]
        return np.hstack(map_on_cores(self._mean_over_classes, tasks))

    def _mean_over_classes(self, weights: np.ndarray) -> np.ndarray:
        weights = narrowed(weights)
        objects = np.diff(self._objects(weights), axis=0).astype(np.float32)
        ranked, ignored = self._ranked(weights), self._ignored(weights)
        ap = np.zeros((self._thresholds * len(objects), weights.shape[1]), np.float32)
        for bundle in self._bundles:
            hits, so_far = bundle.hits(weights), bundle.detections(ranked, ignored)
            to_find = objects[bundle.curves % len(objects)].clip(min=1)
            ap[bundle.curves] = _area_under_envelope(hits, so_far, to_find, self._sampled)
        present = (objects > 0).sum(0)
        total = ap.reshape(self._thresholds, *objects.shape).sum(1, dtype=float)
        return total / np.where(present, present, np.nan)


def _of_similar_length(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the curves that have peaks, in groups whose numbers of them differ by under a fifth."""
    curves = np.flatnonzero(lengths)
    size = (4 * np.log2(lengths[curves])).astype(int)
    for members in filter(len, rows_by_group(size, size.max(initial=0) + 1)):
        most = max(_PEAKS_PER_BUNDLE // lengths[curves[members]].max(), 1)
        yield from (curves[members[some]] for some in row_blocks(len(members), most))


def _laid_out(first: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the (L, M, C) peaks of C curves, in M stretches of L. A short one repeats its last."""
    stretches = -(-lengths.max() // STRETCH)
    place = np.arange(stretches * -(-lengths.max() // stretches)).reshape(stretches, -1).T
    return first + np.minimum(place[..., None], lengths - 1)


class _Bundle:
    """C curves that are computed together, from their (C,) origins and their (L, M, C) peaks."""

    def __init__(
        self, curves: np.ndarray, origins: _Points, peaks: _Points, hit_image: np.ndarray
    ) -> None:
        self.curves, self._origins, self._peaks = curves, origins, peaks
        counts = peaks.hits[-1, -1] - origins.hits
        earlier = np.cumsum(counts) - counts
        self._hits = RunningSums(
            hit_image[concatenated_ranges(origins.hits, counts)[1]],
            np.append(earlier, peaks.hits - origins.hits + earlier),
        )

    def hits(self, weights: np.ndarray) -> np.ndarray:
        """Return the (L, M, C, B) weight of the hits up to each peak."""
        origins, peaks = np.split(self._hits(weights), [len(self.curves)])
        peaks = peaks.reshape(*self._peaks.hits.shape, -1)
        peaks -= origins
        return peaks.astype(np.float32)

    def detections(self, ranked: np.ndarray, ignored: np.ndarray) -> np.ndarray:
        """Return the same for all detections that count, from the two lists' running sums."""
        so_far = ranked.take(self._peaks.ranked, 0)
        so_far -= ignored.take(self._peaks.ignored, 0)
        so_far -= ranked[self._origins.ranked] - ignored[self._origins.ignored]
        return so_far.astype(np.float32)


def _area_under_envelope(
    hits: np.ndarray, so_far: np.ndarray, objects: np.ndarray, sampled: bool
) -> np.ndarray:
    """Return the (C, B) AP of curves (L, M, C, B), which are overwritten, given their objects."""
    so_far += 1e-30  # a resample may have drawn none of these images
    precision = np.divide(hits, so_far, out=so_far)
    accumulate_in_place(np.maximum, precision[::-1])
    best_later = np.maximum.accumulate(precision[0, :0:-1])[::-1]
    np.maximum(precision[:, :-1], best_later, out=precision[:, :-1])
    reached, whole = _recalls_reached(hits, objects) if sampled else (hits, objects)
    area = precision[0, 0] * (reached[0, 0] + sampled)  # a recall of 0 is always reached
    area += np.einsum("mcb,mcb->cb", precision[0, 1:], reached[0, 1:] - reached[-1, :-1])
    area += np.einsum("lmcb,lmcb->cb", precision[1:], reached[1:] - reached[:-1])
    return area / whole


def _recalls_reached(hits: np.ndarray, objects: np.ndarray) -> tuple[np.ndarray, int]:
    """Return how many of COCO's recalls above 0 the `hits` reach, and the number of all of them."""
    percent = np.divide(np.multiply(hits, 100, out=hits), objects, out=hits)
    reached = np.floor(percent)
    exact = np.flatnonzero(reached == percent)
    flat = reached.reshape(-1)
    flat[exact] -= _IS_ROUNDED_UP[flat[exact].astype(int)]
    return reached, len(_IS_ROUNDED_UP)
