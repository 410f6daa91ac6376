"""Joining predictions to ground truth: which image and which class each detection is of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from probdet.distributions import BoxDistribution
from probdet.errors import InputError
from probdet.structures.class_alignment import align_classes
from probdet.structures.columns import Columns
from probdet.structures.fitted_images import fitted_images, training_images
from probdet.structures.ground_truth import GroundTruth, Images
from probdet.structures.image_alignment import count_unpredicted, image_index, with_recorded_sizes
from probdet.structures.predictions import Predictions

# Fills in the unknown sizes of the images where a mask is true.
MeasureImages = Callable[[Images, np.ndarray], Images]


@dataclass(frozen=True, eq=False)
class AlignedDetections(Columns):
    """Detections in the terms of `gt`, one row each.

    Attributes:
        row: the detection's row in the predictions that were given.
        image, label: indices into `gt.images` and `gt.classes`.
        score, mean: as in `Predictions`.
        probs: in the order of `gt.classes`, then background under a softmax.
        gt: the ground truth to score against, with its boxes in pixels.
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
        """Whether the class vectors are softmax values, with background last."""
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
        """Return the detections and the ground truth of the images where `keep` is true."""
        part = self[keep[self.image]]
        return part.replace(image=(np.cumsum(keep) - 1)[part.image], gt=self.gt.on_images(keep))

    def noting(self, note: str) -> "AlignedDetections":
        """Return the same detections with one more note for the user."""
        return self.replace(notes=(*self.notes, note))


def join(
    gt: GroundTruth,
    predictions: Predictions,
    class_map: Mapping[str, str] | None = None,
    keep_fitted: bool = False,
    measure: MeasureImages | None = None,
) -> AlignedDetections:
    """Join the two tables, or say why they do not belong together.

    Most callers want `probdet.data.align`, which also measures image files.

    Args:
        gt: the annotations.
        predictions: the N detections.
        class_map: the ground truth's name for each class that the model names otherwise.
        keep_fitted: whether to keep the images that the model records having been fitted on.
        measure: asked for the sizes of images with detections, where neither table has them.
            Relative boxes need it.

    Returns:
        The detections that can be scored, at most N, with notes on those that were left out.
    """
    # Open Images' files omit the images that have nothing verified.
    image = image_index(gt.images, predictions, gt.source, lenient=not gt.rules.lists_every_image)
    gt = _with_sizes(gt, predictions, image, measure)
    gt, label, probs, activation, notes = align_classes(gt, predictions, class_map or {})
    if activation is not None:
        predictions = predictions.with_metadata(activation=activation)
    aligned = AlignedDetections(
        row=np.arange(len(predictions)),
        image=image,
        label=label,
        score=predictions.score,
        mean=predictions.mean,
        probs=probs,
        gt=gt,
        predictions=predictions,
        notes=(*gt.notes, *notes),
    )
    if (image < 0).any():
        aligned = aligned.noting(f"Left out {(image < 0).sum()} detections on unannotated images.")
    usable = (image >= 0) & (label >= 0)
    if not usable.all():
        aligned = aligned[usable]
    if unpredicted := count_unpredicted(gt.images, predictions):
        aligned = aligned.noting(f"The model never saw {unpredicted} of the annotated images.")
    if not keep_fitted:
        aligned = _without_fitted(aligned, predictions)
    if trained := training_images(aligned.gt.images, predictions).sum():
        aligned = aligned.noting(
            f"The model was trained on {trained} of these {len(aligned.gt.images)} images, so the "
            "figures flatter it."
        )
    return aligned


def _with_sizes(
    gt: GroundTruth, predictions: Predictions, image: np.ndarray, measure: MeasureImages | None
) -> GroundTruth:
    """Fill in the image sizes that the ground truth lacks, and so turn its boxes into pixels."""
    if (gt.images.width * gt.images.height).all():
        return gt
    images = with_recorded_sizes(gt.images, predictions)
    detected = np.bincount(image[image >= 0], minlength=len(images)) > 0
    if not (images.width * images.height)[detected].all():
        if measure is not None:
            images = measure(images, detected)
        elif gt.relative:
            raise InputError("Relative boxes need image sizes, which neither file has.")
    return gt.with_sizes(images.width, images.height)


def _without_fitted(aligned: AlignedDetections, predictions: Predictions) -> AlignedDetections:
    used = fitted_images(aligned.gt.images, predictions)
    if not used.any():
        return aligned
    if used.all():
        raise InputError(
            f"The model was fitted on all {len(used)} images of {aligned.gt.source}, so its "
            "scores would flatter it. Use other images, or `keep_fitted`."
        )
    note = f"Left out {used.sum()} images that the model was fitted on (`keep_fitted` keeps them)."
    return aligned.on_images(~used).noting(note)
