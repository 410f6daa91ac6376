"""Scores, covariances, region radii and hardness, fitted together from any detector's output."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from msgspec import UNSET, UnsetType

from probdet import distributions
from probdet.calibration.ranking import Ranking
from probdet.calibration.recalibration.features import Features
from probdet.calibration.recalibration.hardness import Hardness
from probdet.calibration.recalibration.score_map import ScoreMap, with_score
from probdet.calibration.recalibration.spread import Spread
from probdet.data import align, read_ground_truth, read_predictions
from probdet.data.fitted_transform import FittedTransform
from probdet.distributions import gaussian
from probdet.errors import InputError
from probdet.evaluation.matching.greedy import best_f1_threshold
from probdet.evaluation.matching.partitions import matches_on_objects
from probdet.evaluation.metrics.scores import residuals
from probdet.files import PathLike
from probdet.structures import Classes, GroundTruth, Metadata, Predictions
from probdet.structures.class_alignment import class_index, model_classes
from probdet.structures.columns import Id
from probdet.structures.fitted_images import refuse_fitted
from probdet.structures.validation import refuse_rows

MIN_BOXES = 20  # fewer say nothing about a 95% region


class Calibration(FittedTransform, frozen=True, kw_only=True, tag="probdet calibration"):
    """
    Attributes:
        score_threshold: on the original scores. The radii hold for detections at or above it.
        image_ids, file_names: the images that it was fitted on; the names only where known.
    """

    classes: Classes
    scores: ScoreMap
    spread: Spread
    hardness: Hardness
    radii: tuple[float, float, float]
    score_threshold: float
    image_ids: list[Id]
    file_names: list[str] | UnsetType = UNSET

    @classmethod
    def fit(
        cls,
        gt: PathLike | GroundTruth,
        predictions: PathLike | Predictions,
        score_threshold: float | None = None,
        **alignment: Any,
    ) -> Self:
        """Fit on images that the detector never trained on. `alignment` goes to `align`."""
        gt, predictions = read_ground_truth(gt), read_predictions(predictions)
        _check_scores(predictions)
        found, features = align(gt, predictions, **alignment), Features(predictions)
        refuse_fitted(found.gt.images, predictions, "calibrate")
        if score_threshold is None:
            score_threshold = best_f1_threshold(found) or 0.0
        matches = matches_on_objects(found)
        rows, residual = found.row[matches.detection], residuals(found, matches)
        confident = predictions.score[rows] >= score_threshold
        by_score = Ranking(found, found.score)
        counts, correct = by_score.counts, by_score.correct
        if (usable := min(confident.sum(), correct.sum())) < MIN_BOXES:
            raise InputError(
                f"{predictions.source} has only {usable} correct detections with a score of "
                f"{score_threshold:.3f} or more, but it takes {MIN_BOXES}. Use more images."
            )

        scores = ScoreMap.fit(found.score[counts], correct[counts])
        spread = Spread.fit(features, rows, residual)
        logits, names = scores.logits(predictions.score), found.gt.images.file_name
        return cls(
            model=predictions.metadata.model,
            classes=model_classes(gt, predictions),
            scores=scores,
            spread=spread,
            hardness=Hardness.fit(features, found, by_score, logits, spread.corrects),
            radii=_radii(spread(features)[rows[confident]], residual[confident]),
            score_threshold=float(score_threshold),
            image_ids=sorted(set(predictions.image_id[found.row].tolist())),
            file_names=sorted(names) if (names != "").all() else UNSET,
        )

    def describe(self, metadata: Metadata) -> Metadata:
        self.check_model(metadata)
        images: dict[str, list] = {"image_ids": self.image_ids}
        if self.file_names:  # with those of an earlier calibration, which still has its effect
            earlier = metadata.applied.get("calibration", {}).get("file_names", ())
            images["file_names"] = [*earlier, *self.file_names]
        return replace(
            metadata,
            classes=metadata.classes or self.classes,
            model=f"{metadata.model} calibrated:{self.digest}".strip(),
            radii=self.radii,
            applied=metadata.applied | {"calibration": images},
        )

    def apply(self, predictions: Predictions) -> Predictions:
        """The same rows, with a `hardness` column and the old scores as `raw_score`."""
        p, metadata = predictions, self.describe(predictions.metadata)
        _check_scores(p)
        needs_hardness = "trained" in self.hardness.areas and "hardness" not in p.extras
        if len(p) and (needs_hardness or (self.spread.corrects and p.covariance is None)):
            raise InputError(f"{p.source} lacks columns of the predictions that were calibrated.")
        if not len(p):
            extras = {"hardness": np.zeros(0)} | p.extras
            p = p.replace(covariance=np.zeros((0, 4, 4)), extras=extras)
        assert metadata.classes is not None
        label, features = class_index(p, metadata.classes, "the calibration"), Features(p)
        score, probs = self.scores(p.score), p.probs
        if probs is not None:
            softmax = probs.shape[1] > len(metadata.classes)
            probs = with_score(probs, label, score, softmax)
            metadata = replace(metadata, activation="softmax" if softmax else "sigmoid")
        spread = self.spread(features)
        extras = {"raw_score": p.score} | spread.extras
        extras["hardness"] = self.hardness(features, self.scores.logits(p.score))
        return spread.replace(score=score, probs=probs, extras=extras, metadata=metadata)

    def __str__(self) -> str:
        old = np.array([0.3, 0.5, 0.7, 0.9, 0.99])
        scores = ", ".join(f"{a:g} -> {b:.2f}" for a, b in zip(old, self.scores(old), strict=True))
        areas = ", ".join(f"{name} {area:.4f}" for name, area in self.hardness.areas.items())
        radii = ", ".join(f"{radius:.2f}" for radius in self.radii)
        return (
            f"Scores:      {scores}\n"
            f"Covariances: {'rescaled' if self.spread.corrects else 'added'}\n"
            f"Radii:       {radii} sigma for 50, 90 and 95%, "
            f"from raw score {self.score_threshold:.2f}\n"
            f"Hardness:    {self.hardness.winner} (held-out area under risk-coverage: {areas})"
        )


def _radii(boxes: Predictions, residual: np.ndarray) -> tuple[float, float, float]:
    """The Mahalanobis distances that hold each of `REGION_LEVELS` of the errors (N, 4)."""
    assert boxes.covariance is not None
    factor = gaussian.cholesky(boxes.covariance, jitter=1e-9)
    distance = np.nan_to_num(np.sqrt(gaussian.mahalanobis_squared(residual, factor)), nan=1e9)
    # The (n + 1) p-th smallest is what covers a share p of new boxes.
    return tuple(np.quantile(distance, distributions.REGION_LEVELS, method="weibull").tolist())


def _check_scores(predictions: Predictions) -> None:
    outside = (predictions.score < 0) | (predictions.score > 1)
    refuse_rows(
        outside, f"{predictions.source}, record", "score must be from 0 to 1 to be calibrated."
    )
