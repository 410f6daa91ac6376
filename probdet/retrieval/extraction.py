"""From a file of boxes, of whichever kind, to boxes with features."""

from pathlib import Path

import numpy as np

from probdet.data import Predictions, read_ground_truth, read_predictions
from probdet.data.io import existing
from probdet.data.objects import labelled_objects, read_views
from probdet.data.sources import locate_predictions
from probdet.errors import InputError
from probdet.files import PathLike
from probdet.retrieval.embedding import Embedding
from probdet.retrieval.features import DEFAULT_NETWORK, Extractor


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
    objects, where, image = locate_predictions(
        objects, read_ground_truth(gt) if gt else None, images
    )
    return Extractor(network or DEFAULT_NETWORK, device).add_to(objects, where, image)


def _boxes(path: Path, images: PathLike | None) -> Predictions:
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(4096).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
        if start.startswith((b"[", b"PAR1")):
            return read_predictions(path)
        if path.suffix.lower() in (".csv", ".tsv") and b"xmin" not in start.lower():
            return read_views(path, images)
    return labelled_objects(read_ground_truth(path), images)


def query_vector(objects: Predictions, image: PathLike, embedding: PathLike | None) -> np.ndarray:
    """The vector of a picture of one object, made as those of `objects` were."""
    applied, learned = objects.metadata.applied, Embedding.load(embedding) if embedding else None
    if "features" not in applied or (learned and learned.digest) != applied.get("embedding"):
        raise InputError(
            f"To search {objects.source} by picture, it needs features from `probdet embed "
            "extract`, and --embedding must name the embedding that was applied to it, if any."
        )
    feature = Extractor(applied["features"])(image)[0]
    return learned(feature) if learned else feature
