"""The choices in which evaluation protocols differ."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from probdet.evaluation import harakeh2021
from probdet.evaluation.matching import partitions
from probdet.evaluation.matching.greedy import best_f1_threshold
from probdet.evaluation.matching.partitions import Matches
from probdet.evaluation.metrics.coco_ap import LIMIT, CocoEvaluation, detection_limit
from probdet.evaluation.metrics.scores import ClassScores, proper_class_scores
from probdet.structures import AlignedDetections


@dataclass(frozen=True)
class Protocol:
    """
    Attributes:
        match: pairs detections with objects, and marks the missed objects.
        confidence: what the score threshold applies to.
        threshold, threshold_origin: the score threshold if none is given, and its name in reports.
        detection_limit: how many detections of a class in an image count towards AP.
        class_scores: the NLL and Brier score of class vectors.
        jitter: added to the covariance's diagonal for the box scores, in square pixels.
    """

    match: Callable[[AlignedDetections], tuple[Matches, np.ndarray]] = partitions.match
    confidence: Callable[[AlignedDetections], np.ndarray] = lambda found: found.score
    threshold: Callable[[AlignedDetections, CocoEvaluation], float | None] = (
        lambda detections, coco: best_f1_threshold(detections)
    )
    threshold_origin: str = "best F1"
    detection_limit: Callable[[AlignedDetections], int] = detection_limit
    class_scores: ClassScores = proper_class_scores
    jitter: float = 0.0


PROTOCOLS = {
    "default": Protocol(),
    "harakeh2021": Protocol(
        match=harakeh2021.match,
        confidence=harakeh2021.confidence,
        threshold=lambda detections, coco: harakeh2021.threshold(coco),
        threshold_origin="best F1 per class",
        detection_limit=lambda detections: LIMIT,
        class_scores=harakeh2021.class_scores,
        jitter=0.01,
    ),
}
