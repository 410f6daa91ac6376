"""What a prediction file says about each edge of each box: the inputs of calibration's networks.

Offsets are in box sizes and count outward, so that one network serves all four edges. Only a
detection's own image is consulted, so a frame gives the same result alone as in a file.
Shapes: N detections, P pairs of overlapping detections, F inputs.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import msgspec
import numpy as np

from probdet.calibration.primitives import add_pair_sums, nearby_pairs, positions
from probdet.calibration.recalibration.score_map import logit
from probdet.distributions.arrays import known_true
from probdet.structures import Classes, Images, Predictions
from probdet.structures.boxes import area, intersection
from probdet.structures.columns import Columns, dense_codes

OUTWARD = np.array([-1.0, -1, 1, 1])

# The rows of the inputs. The first describe the detection alone, and need the least data to fit.
CONSTANT, SIZE_ACROSS, SIZE_ALONG, SCORE_LOGIT, GIVEN_SIGMA, GIVEN_MEAN_SIGMA = range(6)
SCORE, WEAKEST_SCORE = 6, 7
BASIC_INPUTS, _OWN_INPUTS = 6, 19
_NEIGHBOUR_KINDS = 7
INPUTS = _OWN_INPUTS + 4 * _NEIGHBOUR_KINDS

_WHICH_EDGE = np.array([[1, -1, 1, -1], [0, 1, 0, -1]])[..., None]
_USUAL_SIZES = 40
_ALL = slice(None)
_ROWS_PER_BLOCK = 1536  # whose inputs and hidden layers stay in the processor's cache


@dataclass(frozen=True, eq=False)
class Detections(Columns):
    """The columns that the inputs are made from.

    Attributes:
        image: (N,) numbers from 0.
        label: (N,) indices into the calibration's K classes, or K for another.
        score: (N,), before calibration.
        box: (N, 4) corners in pixels.
        image_size: (N, 2) width and height in pixels; 0 until an unknown one has been guessed.
        size_certainty: (N, 2), the chance that each of those is right.
        covariance: (N, 4, 4), the detector's own, if it is used.
    """

    image: np.ndarray
    label: np.ndarray
    score: np.ndarray
    box: np.ndarray
    image_size: np.ndarray
    size_certainty: np.ndarray
    covariance: np.ndarray | None

    @property
    def edge_size(self) -> np.ndarray:
        """(N, 4), the box's extent across each edge, of at least a pixel."""
        return np.maximum(self.box.take([2, 3, 2, 3], 1) - self.box.take([0, 1, 0, 1], 1), 1)

    @property
    def margin(self) -> np.ndarray:
        """(N, 4), how many pixels each edge lies inside the image's border."""
        return np.hstack([self.box[:, :2], self.image_size - self.box[:, 2:]])

    def size_and_margin(self) -> np.ndarray:
        """Return `edge_size` and `margin` as the networks take them: (2, 4, N) float32."""
        return np.array([self.edge_size.T, self.margin.T], np.float32, like=self.box)

    def blocks(self, share_read: float = 1.0) -> list[np.ndarray]:
        """Return the rows in blocks of a few whole images; of more if only a share will be read."""
        size = int(_ROWS_PER_BLOCK / max(share_read, 0.05))
        if len(self.image) <= size:
            return [np.arange(len(self.image))]
        order = np.argsort(self.image, kind="stable")
        image = self.image[order]
        starts = np.unique(image.searchsorted(image[::size]))
        return [order[start:end] for start, end in pairwise([*starts, len(order)])]


class UsualSizes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The commonest image sizes, from which to guess the borders that plain results do not give.

    Attributes:
        lengths: the commonest widths, and the commonest heights, in pixels.
        shares: for each of those, the share of the images that have it.
    """

    lengths: tuple[list[int], list[int]]
    shares: tuple[list[float], list[float]]

    @classmethod
    def fit(cls, width: np.ndarray, height: np.ndarray) -> Self:
        """Count the (I,) sizes of some images, where 0 stands for unknown."""
        lengths, shares = [], []
        for side in (width, height):
            values, counts = np.unique(side[side > 0], return_counts=True)
            usual = np.argsort(-counts, kind="stable")[:_USUAL_SIZES]
            lengths.append(values[usual].tolist())
            shares.append((counts[usual] / len(side)).round(4).tolist())
        return cls((lengths[0], lengths[1]), (shares[0], shares[1]))

    def fill_in(self, detections: Detections) -> Detections:
        """Return the detections of some whole images, with a guess for each unknown size."""
        unknown = detections.image_size == 0
        if known_true(~unknown.any()):
            return detections
        images, image = np.unique(detections.image, return_inverse=True)
        extent = np.zeros((len(images), 2), like=images)
        np.maximum.at(extent, image, detections.box[:, 2:])
        guess, certainty = np.stack([self._guess(axis, extent[:, axis]) for axis in (0, 1)], -1)
        return detections.replace(
            image_size=np.where(unknown, guess[image], detections.image_size),
            size_certainty=np.where(unknown, certainty[image], 1),
        )

    def _guess(self, axis: int, extent: np.ndarray) -> np.ndarray:
        """Return (2, I): the likeliest length, given how far the boxes reach, and its chance."""
        extent, other = extent[:, None], 1 - sum(self.shares[axis])
        # The last column stands for any other size, whose border is taken to be far away.
        usual = np.array([*self.lengths[axis], 0])
        lengths = np.where(usual > 0, usual, 2 * abs(extent) + 640)
        # Boxes may end anywhere, but often near the border, or exactly on it if they are clipped.
        gap = (lengths - extent) / lengths
        likelihood = 20 * np.exp(-abs(gap) / 0.015) + (gap > 0) + 200 * (abs(gap) < 2e-5)
        posterior = likelihood * [*self.shares[axis], max(other, 0.01)]
        best = posterior.argmax(1)
        chance = posterior.max(1) / posterior.sum(1) * (best < lengths.shape[1] - 1)
        return np.stack([np.take_along_axis(lengths, best[:, None], 1)[:, 0], chance])


class InputSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Which facts about predictions a calibration reads: those that it was fitted with.

    Attributes:
        least_score: the weakest that it saw. Weaker detections do not count as neighbours.
        uses_covariance: whether the detector's own covariance is read.
        uses_image_sizes: whether the images' sizes are read where the predictions give them.
        usual_sizes: from which they are guessed otherwise.
    """

    least_score: float
    uses_covariance: bool
    uses_image_sizes: bool
    usual_sizes: UsualSizes

    @classmethod
    def fit(cls, predictions: Predictions, annotated: Images) -> Self:
        """Return the settings for predictions like these, on images like the `annotated` ones."""
        seen = predictions.metadata.images
        has_sizes = seen is not None and bool((seen.width * seen.height).all())
        sized = seen if seen is not None and has_sizes else annotated
        return cls(
            least_score=float(predictions.score.min()),
            uses_covariance=predictions.covariance is not None
            and bool(predictions.covariance.any()),
            uses_image_sizes=has_sizes,
            usual_sizes=UsualSizes.fit(sized.width, sized.height),
        )

    def detections(self, predictions: Predictions, classes: Classes) -> Detections:
        """Return the columns of `predictions` that the inputs are made from."""
        size = np.zeros_like(predictions.mean[:, :2], float)
        if self.uses_image_sizes and (images := predictions.metadata.images):
            row = positions(predictions.image_id, images.id)
            size += np.stack([images.width, images.height], 1)[row] * (row >= 0)[:, None]
        return Detections(
            image=dense_codes(predictions.image_id),
            label=positions(predictions.category_id, classes.id_column) % (len(classes) + 1),
            score=predictions.score,
            box=predictions.mean,
            image_size=size,
            size_certainty=np.ones_like(size),
            covariance=predictions.covariance if self.uses_covariance else None,
        )

    def read(
        self, detections: Detections, rows: np.ndarray | slice = _ALL
    ) -> tuple[Detections, np.ndarray]:
        """Return `rows` of some whole images' detections with their sizes, and `edge_inputs`."""
        detections = self.usual_sizes.fill_in(detections)
        return detections[rows], edge_inputs(detections, self.least_score, rows)


def edge_inputs(
    everything: Detections, least_score: float, rows: np.ndarray | slice = _ALL
) -> np.ndarray:
    """Describe each edge of some detections.

    Args:
        everything: the detections of some whole images.
        least_score: weaker detections do not count as neighbours.
        rows: the indices of the N to describe, if not all.

    Returns:
        (F, 4, N) in single precision, each row of about unit size.
    """
    detections = everything[rows]
    inputs = np.zeros((INPUTS, 4, len(detections.box)), np.float32, like=detections.box)
    size, margin = detections.size_and_margin()
    score = detections.score.clip(min=least_score)
    inputs[CONSTANT] = 1
    inputs[SIZE_ACROSS] = np.log(size / 64)
    inputs[SIZE_ALONG] = inputs[SIZE_ACROSS, ::-1]
    inputs[SCORE_LOGIT] = logit(score).clip(-9, 9) / 3
    inputs[SCORE] = 2 * score - 1
    if detections.covariance is not None:
        variance = detections.covariance.diagonal(0, 1, 2).T / size**2
        inputs[GIVEN_SIGMA] = np.log(variance.clip(1e-7, 10)) / 2 + 3
        inputs[GIVEN_MEAN_SIGMA] = inputs[GIVEN_SIGMA].mean(0)

    # The weakest score shows whether a missing neighbour was never there, or may have been dropped.
    counted_score = np.where(everything.score >= least_score, everything.score, 0)
    image = np.unique(everything.image, return_inverse=True)[1]
    weakest = np.ones_like(counted_score, float)
    np.minimum.at(weakest, image, everything.score.clip(min=least_score))
    inputs[WEAKEST_SCORE] = 2 * weakest[image[rows]] - 1
    same_class = np.unique(image * (1 << 31) + everything.label, return_inverse=True)[1]
    for row, group in ((8, image), (9, same_class)):
        inputs[row] = np.log(np.bincount(group, counted_score)[group[rows]] + 0.1) / 2

    # An edge at the image's border cannot move outward.
    certainty = np.concatenate(
        [np.ones_like(margin[:2]), detections.size_certainty.T], dtype=np.float32
    )
    inputs[10:12] = _WHICH_EDGE
    inputs[12] = certainty - 1
    inputs[13] = certainty * (np.log((margin / size).clip(0, 2) + 0.01) - 0.7) / 2
    inputs[14] = certainty * (np.tanh(margin / 4) - 1)
    inputs[15] = certainty * (np.tanh(10 * margin / size) - 1)
    inputs[16] = inputs[15, [2, 3, 0, 1]]
    near = (abs(margin) < 0.1 * size) | (abs(margin) < 6)
    inputs[17] = near * np.log(abs(margin) + 0.3)
    inputs[18] = near * (10 * margin / size).clip(-5, 5)

    sums = _neighbour_sums(everything, counted_score, rows)
    total = sums[:, :1]
    signed, absolute = sums[:, 1:5] / (total + 0.003), sums[:, 5:] / (total + 0.003)
    facts = (
        np.log1p(100 * total) / 2,
        2 * signed,
        np.tanh(10 * signed),
        np.log1p(100 * absolute) / 2,
    )
    for first, by_kind in zip(range(_OWN_INPUTS, INPUTS, _NEIGHBOUR_KINDS), facts, strict=True):
        inputs[first : first + _NEIGHBOUR_KINDS] = by_kind
    return inputs


def _neighbour_sums(
    detections: Detections, score: np.ndarray, rows: np.ndarray | slice
) -> np.ndarray:
    """Sum over each kind of overlapping neighbour of N `rows`, each by its weight.

    Returns:
        (kinds, 9, N): the weights, then the four edges' offsets from ours, then their magnitudes.
    """
    label, image = detections.label, detections.image
    box, score = detections.box.astype(np.float32), score.astype(np.float32)
    box_area = area(box).clip(min=1e-6)
    unit = (OUTWARD / detections[rows].edge_size).astype(np.float32)
    sums = np.zeros((len(unit), _NEIGHBOUR_KINDS, 9), np.float32, like=box)
    for place, theirs in nearby_pairs(detections.box[rows], image[rows], detections.box, image):
        ours = place if isinstance(rows, slice) else rows[place]
        our_box, their_box = box.take(ours, 0), box.take(theirs, 0)
        shared = intersection(our_box, their_box) * (ours != theirs)
        iou = shared / (box_area[ours] + box_area[theirs] - shared)
        ours_inside, theirs_inside = shared / box_area[ours], shared / box_area[theirs]
        same_class, their_score = label[ours] == label[theirs], score[theirs]
        same, other = same_class * their_score, ~same_class * their_score
        nested, close = same * (1 - iou) * np.sqrt(iou), iou * iou
        weights = (
            same * iou,  # rivals for the same object
            np.sqrt(same) * close * close,  # near copies, however weak
            other * close * iou,  # the same object, taken for another class
            nested * np.square(ours_inside * ours_inside),  # the whole, of which ours is a part
            nested * np.square(theirs_inside * theirs_inside),  # a part of ours
            (their_score > score[ours]) * their_score * their_score * close,  # stronger boxes
            other * ours_inside,  # whatever else may hide ours
        )
        values = np.ones((len(ours), 9), np.float32, like=ours)
        values[:, 1:5] = offset = ((their_box - our_box) * unit.take(place, 0)).clip(-1, 3)
        values[:, 5:] = abs(offset)
        add_pair_sums(sums, place, weights, values)
    return sums.transpose(1, 2, 0).copy()
