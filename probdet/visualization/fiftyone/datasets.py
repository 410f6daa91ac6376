"""A persistent dataset from a prediction file, made once and then reused."""

import hashlib
import re
from pathlib import Path
from typing import Any

import fiftyone as fo
import numpy as np

import probdet
from probdet.data import read_ground_truth, read_predictions
from probdet.data.sources import ImageSource, locate_predictions
from probdet.errors import InputError
from probdet.evaluation import Report
from probdet.files import PathLike
from probdet.structures import GroundTruth, Predictions
from probdet.structures.columns import positions
from probdet.visualization import style
from probdet.visualization.fiftyone.documents import relative_boxes, sizes_of, write_labels
from probdet.visualization.fiftyone.fields import write_predictions

FIELD, GT_FIELD = "predictions", "ground_truth"


def load(
    predictions: PathLike | Predictions,
    gt: PathLike | GroundTruth | None = None,
    images: PathLike | None = None,
    name: str | None = None,
    score_threshold: float | None = None,
    **options: Any,
) -> fo.Dataset:
    """Return the dataset for these inputs. If it exists, it is returned untouched, with its tags.

    Args:
        predictions: a prediction file, or its contents.
        gt: annotations. With them, the predictions are evaluated and mistakes get saved views.
        images: the image folder. By default, it is sought near the annotations or predictions.
        name: the dataset's name. By default, it is made from the inputs.
        score_threshold: the lowest score that the views show. By default the one with the best F1,
            or 0.5 without `gt`.
        options: are passed to `probdet.evaluate`.

    Returns:
        A persistent dataset, with the fields "predictions" and, given `gt`, "ground_truth".
    """
    truth, report = None if gt is None else read_ground_truth(gt), None
    predictions, source, image = locate_predictions(read_predictions(predictions), truth, images)
    if truth is not None:
        report = probdet.evaluate(
            truth, predictions, score_threshold=score_threshold, images=images, **options
        )

    digest = _digest(predictions, source, report, score_threshold)
    if not name:
        stem = re.sub(r"[^A-Za-z0-9]+", "-", Path(predictions.source).stem)
        name = f"{stem:.60}-{digest[:8]}"
    if fo.dataset_exists(name):
        if (dataset := fo.load_dataset(name)).info.get("probdet_inputs") != digest:
            raise InputError(
                f"FiftyOne has a dataset {name!r} with other contents; choose another `name`."
            )
        return dataset

    # It gets its name, and persists, only once it is whole.
    dataset, source = fo.Dataset(), source.with_sizes()
    _add_samples(dataset, source)
    if report is not None:
        _add_ground_truth(dataset, source, report)
    gt_field = GT_FIELD if report else None
    write_predictions(
        dataset, source.images, predictions, image, FIELD, report, gt_field, score_threshold
    )
    # The App writes labels in white, so the two labelled fields need dark colours.
    colours = {GT_FIELD: style.BLUE, FIELD: style.VERMILION, f"{FIELD}_uncertainty": style.YELLOW}
    scheme = [{"path": path, "fieldColor": colour} for path, colour in colours.items()]
    dataset.app_config.color_scheme = fo.ColorScheme(color_by="field", fields=scheme)
    dataset.info["probdet_inputs"] = digest
    dataset.save()
    dataset.name, dataset.persistent = name, True
    return dataset


def _digest(
    predictions: Predictions, source: ImageSource, report: Report | None, threshold: float | None
) -> str:
    """Return a hash of all that a dataset is made from."""
    columns: list[np.ndarray | None]
    columns = [predictions.image_id, predictions.category_id, predictions.score, predictions.mean]
    columns += [predictions.covariance, predictions.probs, *predictions.extras.values()]
    columns += [source.images.file_name]
    if report is not None:
        gt = report.details.kept.gt
        columns += [gt.image, gt.label, gt.box, gt.crowd, report.details.matches.partition]
    settings = (predictions.metadata.to_dict(), source.folder.resolve(), threshold)
    digest = hashlib.sha256(repr(settings).encode())
    for column in columns:
        if column is None:
            continue
        holds_strings = column.dtype == object
        digest.update(repr(column.tolist()).encode() if holds_strings else column.tobytes())
    return digest.hexdigest()


def _add_samples(dataset: fo.Dataset, source: ImageSource) -> None:
    rows = zip(*source.images.to_lists().values(), strict=True)
    samples = [
        fo.Sample(
            str(source.folder.resolve() / name),
            metadata=fo.ImageMetadata(width=width, height=height),
            image_id=image_id,
            file_name=name,
        )
        for image_id, name, width, height in rows
    ]
    dataset.add_samples(samples, progress=False)


def _add_ground_truth(dataset: fo.Dataset, source: ImageSource, report: Report) -> None:
    """Add the objects as they were evaluated: on Open Images, that may be in COCO's classes."""
    gt = report.details.kept.gt
    image = positions(gt.images.id, source.images.id)[gt.image]
    # Open Images' boxes are in pixels only where there are detections.
    sizes = (
        sizes_of(source.images, image)
        if gt.rules.gives_image_sizes
        else sizes_of(gt.images, gt.image)
    )
    columns = {
        "label": np.array(gt.classes.names, object)[gt.label],
        "bounding_box": relative_boxes(gt.box, sizes),
        "area": gt.area,
        "iscrowd": gt.crowd,
        f"{FIELD}_missed": report.details.missed,
    }
    write_labels(dataset, dataset.values("id"), GT_FIELD, fo.Detections, image, columns)
