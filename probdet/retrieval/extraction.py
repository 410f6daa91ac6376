"""From a file of boxes, of whichever kind, to boxes with features."""

from pathlib import Path

import numpy as np

from probdet.data import Predictions, read_ground_truth, read_predictions
from probdet.data.io import existing
from probdet.data.objects import labelled_objects, read_views
from probdet.data.records import holds_predictions
from probdet.data.sources import locate_predictions
from probdet.errors import InputError
from probdet.files import PathLike, first_text
from probdet.retrieval.embedding import Embedding


def with_features(
    source: PathLike,
    images: PathLike | None = None,
    gt: PathLike | None = None,
    score_threshold: float = 0.5,
    network: str | None = None,
    device: str | None = None,
) -> Predictions:
    """From annotations, predictions or a table of views. Features that it has already are kept."""
    objects = _boxes(existing(source), images)
    objects = objects[objects.score >= score_threshold]
    if "feature" in objects.extras and network in (None, objects.metadata.applied.get("features")):
        return objects
    from probdet.retrieval.features import DEFAULT_NETWORK, Extractor  # only now is torch needed

    located = locate_predictions(objects, read_ground_truth(gt) if gt else None, images)
    return Extractor(network or DEFAULT_NETWORK, device).add_to(*located)


def _boxes(path: Path, images: PathLike | None) -> Predictions:
    if holds_predictions(path):
        return read_predictions(path)
    # Open Images' boxes are a CSV file too.
    if path.suffix.lower() in (".csv", ".tsv") and "xmin" not in first_text(path).lower():
        return read_views(path, images)
    return labelled_objects(read_ground_truth(path), images)


def query_vector(
    objects: Predictions, image: PathLike, embedding: PathLike | None, device: str | None = None
) -> np.ndarray:
    """The vector of a picture of one object, made as those of `objects` were."""
    from probdet.retrieval.features import Extractor

    applied, learned = objects.metadata.applied, Embedding.load(embedding) if embedding else None
    if "features" not in applied or (learned and learned.digest) != applied.get("embedding"):
        raise InputError(
            f"To search {objects.source} by picture, it needs features from `probdet embed "
            "extract`, and --embedding must name the embedding that was applied to it, if any."
        )
    feature = Extractor(applied["features"], device)(image)[0]
    return learned(feature) if learned else feature
