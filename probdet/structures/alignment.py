"""Joining predictions to ground truth: which image and which class each detection is of."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from probdet.distributions import BoxDistribution
from probdet.errors import InputError
from probdet.files import PathLike
from probdet.structures.class_alignment import align_classes, unknown_ids
from probdet.structures.columns import Columns, positions
from probdet.structures.fitted_images import fitted_images, training_images
from probdet.structures.ground_truth import GroundTruth, Images
from probdet.structures.image_alignment import locate_images
from probdet.structures.predictions import Predictions


@dataclass(frozen=True, eq=False)
class AlignedDetections(Columns):
    """Detections in the terms of `gt`, one row each.

    Attributes:
        row: the detection's row in the predictions that were given.
        image, label: indices into `gt.images` and `gt.classes`.
        score, mean: as in `Predictions`.
        probs: in the order of `gt.classes`, then background under a softmax.
        predictions: all that were given, with their activation named if they have class vectors.
        notes: what was left out or assumed, for the user.
    """

    row: np.ndarray
    image: np.ndarray
    label: np.ndarray
    score: np.ndarray
    mean: np.ndarray
    probs: np.ndarray | None
    gt: GroundTruth
    predictions: Predictions
    notes: tuple[str, ...] = ()

    @property
    def softmax(self) -> bool:
        return self.probs is not None and self.predictions.metadata.activation == "softmax"

    @property
    def covariance(self) -> np.ndarray | None:
        """(N, 4, 4) as in `Predictions`. It is gathered on each use, so slicing stays cheap."""
        everything = self.predictions.covariance
        return None if everything is None else everything[self.row]

    @property
    def distribution(self) -> BoxDistribution | None:
        """Where each true box may lie, or None for plain results. It is gathered on each use."""
        everything = self.predictions.distribution
        return None if everything is None else everything[self.row]

    def on_images(self, keep: np.ndarray) -> "AlignedDetections":
        """Only the images where the mask `keep` is true."""
        part = self[keep[self.image]]
        return part.replace(image=(np.cumsum(keep) - 1)[part.image], gt=self.gt.on_images(keep))

    def noting(self, note: str) -> "AlignedDetections":
        return self.replace(notes=(*self.notes, note))


def align(
    gt: GroundTruth,
    predictions: Predictions,
    images: PathLike | None = None,
    class_map: Mapping[str, str] | None = None,
    keep_fitted: bool = False,
) -> AlignedDetections:
    """Join the two, or say why they do not belong together.

    Args:
        images: the image folder, for sizes that neither side has.
        class_map: the ground truth's name for each class that the model names otherwise.
        keep_fitted: keep the images that the model records having been fitted on.
    """
    # Open Images' files omit the images that have nothing verified.
    image = image_index(gt.images, predictions, gt.source, lenient=not gt.rules.lists_every_image)
    gt = _with_sizes(gt, predictions, image, images)
    gt, label, probs, notes = align_classes(gt, predictions, class_map or {})
    if probs is not None:
        softmax = probs.shape[1] > len(gt.classes)
        predictions = predictions.with_metadata(activation="softmax" if softmax else "sigmoid")
    p = predictions
    aligned = AlignedDetections(
        np.arange(len(p)), image, label, p.score, p.mean, probs, gt, p, notes
    )
    if (image < 0).any():
        aligned = aligned.noting(f"Left out {(image < 0).sum()} detections on unannotated images.")
    if (usable := (image >= 0) & (label >= 0)).sum() < len(p):
        aligned = aligned[usable]
    if (seen := p.metadata.images) is not None:
        unseen = len(gt.images) - np.count_nonzero(np.unique(locate_images(gt.images, seen)) >= 0)
        if unseen:
            aligned = aligned.noting(f"The model never saw {unseen} of the annotated images.")
    if not keep_fitted:
        aligned = _without_fitted(aligned, predictions)
    if trained := training_images(aligned.gt.images, predictions).sum():
        aligned = aligned.noting(
            f"The model was trained on {trained} of these {len(aligned.gt.images)} images, so the "
            "figures flatter it."
        )
    return aligned


def image_index(
    images: Images, predictions: Predictions, owner: str, lenient: bool = False
) -> np.ndarray:
    """Each detection's row in `images`, which belong to `owner`.

    If `lenient`, other images that the model is known to have seen give -1, not an error.
    """
    seen = predictions.metadata.images
    listed = None if seen is None else positions(predictions.image_id, seen.id)
    if seen is not None and listed is not None and (listed >= 0).all():
        image = locate_images(images, seen)[listed]
        if lenient and (image >= 0).any():
            return image
    else:
        image = positions(predictions.image_id, images.id)
    if (image < 0).any():
        raise unknown_ids("image", predictions.image_id[image < 0], images.id, predictions, owner)
    return image


def _with_sizes(
    gt: GroundTruth, predictions: Predictions, image: np.ndarray, folder: PathLike | None
) -> GroundTruth:
    width, height = gt.images.width.copy(), gt.images.height.copy()
    if (width * height).all():
        return gt
    if (seen := predictions.metadata.images) is not None:
        rows = locate_images(gt.images, seen)
        seen, rows = seen[rows >= 0], rows[rows >= 0]
        width[rows], height[rows] = seen.width, seen.height
    detected = np.bincount(image[image >= 0], minlength=len(width)) > 0
    if not (folder or gt.relative) or (width * height)[detected].all():
        return gt.with_sizes(width, height)

    from probdet.data.images import image_folder, with_measured_sizes

    images = gt.images.replace(width=width, height=height)
    try:
        images = with_measured_sizes(images, image_folder(images, gt.source, folder), detected)
        return gt.with_sizes(images.width, images.height)
    except InputError as error:
        raise InputError(
            f"Relative boxes need image sizes, which neither file has. {error}"
        ) from None


def _without_fitted(aligned: AlignedDetections, predictions: Predictions) -> AlignedDetections:
    used = fitted_images(aligned.gt.images, predictions)
    if not used.any():
        return aligned
    if used.all():
        raise InputError(
            f"The model was fitted on all {len(used)} images of {aligned.gt.source}, so its "
            "scores would flatter it. Use other images, or --keep-fitted."
        )
    note = f"Left out {used.sum()} images that the model was fitted on (--keep-fitted keeps them)."
    return aligned.on_images(~used).noting(note)
