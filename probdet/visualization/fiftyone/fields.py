"""Predictions, their uncertainty and their evaluation, as fields of a dataset."""

from typing import Any

import fiftyone as fo
import numpy as np

import probdet
from probdet.distributions import BoxDistribution
from probdet.errors import InputError
from probdet.evaluation import Report
from probdet.evaluation.metrics.scores import class_entropy
from probdet.evaluation.report import detection_results
from probdet.files import PathLike
from probdet.structures import GroundTruth, Images, Predictions
from probdet.structures.alignment import image_index
from probdet.structures.columns import positions, rows_by_group
from probdet.visualization.fiftyone import reading, views
from probdet.visualization.fiftyone.documents import (
    Columns,
    declare,
    relative_boxes,
    select_rows,
    sizes_of,
    to_values,
    write_labels,
)

DEFAULT_THRESHOLD = 0.5  # without ground truth to choose one from
_EDGES = ("left", "top", "right", "bottom")


def add_predictions(
    dataset: fo.Dataset,
    predictions: PathLike | Predictions,
    field: str = "predictions",
    gt_field: str | None = None,
    score_threshold: float | None = None,
) -> Report | None:
    """Add a new label field, an overlay `<field>_uncertainty`, summary fields and saved views.

    Samples are matched by an `image_id`, `coco_id` or `open_images_id` field if there is one, and
    otherwise by file name.

    Args:
        dataset: no field that it already has is replaced.
        predictions: a prediction file, or its contents.
        field: the new field's name.
        gt_field: a `Detections` field to evaluate against. Its objects get `<field>_missed`.
        score_threshold: the lowest score that the views show. By default the one with the best F1,
            or 0.5 without `gt_field`.

    Returns:
        The report, or None without `gt_field`.

    Example:
        >>> report = add_predictions(dataset, "test.parquet", "model", "truth")  # doctest: +SKIP
    """
    if taken := [name for name in dataset.get_field_schema() if name in views.field_names(field)]:
        raise InputError(f"The dataset already has a field {taken[0]}; choose another `field`.")
    predictions = reading.with_class_names(probdet.read_predictions(predictions), dataset)
    images = reading.images_of(dataset, predictions.metadata.images)
    image = image_index(images, predictions, f"the dataset {dataset.name}")
    report = None
    if gt_field:
        gt = reading.read_ground_truth(dataset, gt_field, images, predictions.metadata.classes)
        report = probdet.evaluate(gt, predictions, score_threshold=score_threshold)
        lengths = np.bincount(gt.image, minlength=len(images))
        missed = np.split(_missed_objects(report, gt), np.cumsum(lengths)[:-1])
        path = f"{gt_field}.detections.{field}_missed"
        declare(dataset, path, missed[0])
        dataset.set_values(path, [of_image.tolist() for of_image in missed])
    write_predictions(dataset, images, predictions, image, field, report, gt_field, score_threshold)
    return report


def evaluate(samples: Any, field: str, gt_field: str, **options: Any) -> Report:
    """Evaluate a field that `add_predictions` wrote. The dataset does not change.

    Args:
        samples: a dataset, or a view of one.
        field: the predictions' field.
        gt_field: a `Detections` field of true boxes.
        options: are passed to `probdet.evaluate`.

    Returns:
        The report on the samples and labels that `samples` holds.

    Example:
        >>> evaluate(dataset.match_tags("night"), "model", "ground_truth").ap  # doctest: +SKIP
    """
    predictions = reading.read_predictions(samples, field)
    gt = reading.read_ground_truth(
        samples, gt_field, predictions.metadata.images, predictions.metadata.classes
    )
    return probdet.evaluate(gt, predictions, **options)


def _missed_objects(report: Report, gt: GroundTruth) -> np.ndarray:
    """Return a mask of the missed objects of `gt`, which may have images that `report` left out."""
    mask = np.zeros(len(gt), bool)
    evaluated = positions(report.details.kept.gt.images.id, gt.images.id)
    mask[np.isin(gt.image, evaluated)] = report.details.missed
    return mask


def write_predictions(
    dataset: fo.Dataset,
    images: Images,
    predictions: Predictions,
    image: np.ndarray,
    field: str,
    report: Report | None,
    gt_field: str | None,
    score_threshold: float | None,
) -> None:
    """Write the detections, their overlay, the images' summaries and the saved views.

    Args:
        images: the dataset's samples, in order.
        image: (N,), each detection's row in `images`.
        report: the evaluation against `gt_field`, if there is one. Its threshold is then used.
        dataset, predictions, field, gt_field, score_threshold: as in `add_predictions`.
    """
    if report is not None:
        score_threshold = report.score_threshold or 0.0
    elif score_threshold is None:
        score_threshold = DEFAULT_THRESHOLD
    shown = _shown_columns(predictions, score_threshold)
    if report is not None:
        shown |= _evaluation_columns(report, shown["kept"])
    hidden = reading.hidden_columns(predictions)
    sample_ids, sizes = dataset.values("id"), sizes_of(images, image)
    boxes = {"bounding_box": relative_boxes(predictions.mean, sizes)}
    write_labels(dataset, sample_ids, field, fo.Detections, image, shown | boxes | hidden)

    if (distribution := predictions.distribution) is not None:
        kept = shown["kept"]
        filters = {name: column for name, column in shown.items() if name in views.OVERLAY_FILTERS}
        overlay = select_rows(filters, kept) | _outline_columns(distribution[kept], sizes[kept])
        write_labels(
            dataset, sample_ids, f"{field}_uncertainty", fo.Polylines, image[kept], overlay
        )

    if len(predictions) and "embedding" in predictions.extras:
        _add_similarity(dataset, field, predictions.extras["embedding"], image)
    for name, column in views.summaries(shown, image, images, report).items():
        declare(dataset, f"{field}_{name}", column)
        dataset.set_values(f"{field}_{name}", to_values(column))
    reading.save_description(dataset, field, predictions.metadata, hidden)
    views.save_views(dataset, field, gt_field, shown)


def _outline_columns(distribution: BoxDistribution, image_sizes: np.ndarray) -> Columns:
    """Return the attributes of one `Polyline` for each detection. `image_sizes` is (N, 2)."""
    meaning, lines = distribution.outline()
    return {
        "region": np.full(len(lines), meaning, object),
        "points": (lines / image_sizes[:, None, None]).clip(0, 1).round(4),
        "closed": np.zeros(len(lines), bool),
        "filled": np.zeros(len(lines), bool),
    }


def _add_similarity(
    dataset: fo.Dataset, field: str, embedding: np.ndarray, image: np.ndarray
) -> None:
    """Let the App sort objects by their likeness to a selected one. This loads no model."""
    from fiftyone import brain

    by_sample = zip(dataset.values("id"), rows_by_group(image, len(dataset)), strict=True)
    vectors = {sample_id: embedding[rows] for sample_id, rows in by_sample if len(rows)}
    brain.compute_similarity(
        dataset,
        patches_field=field,
        embeddings=vectors,
        brain_key=f"{field}_similarity",
        backend="sklearn",
        progress=False,
    )


def _shown_columns(predictions: Predictions, score_threshold: float) -> Columns:
    """Return the attributes that the App lists and that need no ground truth."""
    columns = {
        "label": predictions.class_name,
        "confidence": predictions.score,
        "kept": predictions.score >= score_threshold,
    }
    distribution, sigma = predictions.distribution, predictions.sigma
    if distribution is not None and sigma is not None:
        columns["entropy"] = distribution.entropy()
        columns |= _by_edge("sigma", sigma)
        # Until it is calibrated, a 90% region holds far fewer than 90% of real boxes.
        if distribution.calibrated:
            low, high = distribution.region_bounds(0.9)
            columns |= _by_edge("low", low - predictions.mean)
            columns |= _by_edge("high", high - predictions.mean)
            columns["mean_half_width_90"] = (high - low).mean(1) / 2
    if predictions.probs is not None:
        is_softmax = predictions.metadata.activation == "softmax"
        columns["class_entropy"] = class_entropy(predictions.probs, is_softmax)

    parameters = {} if distribution is None else distribution.COLUMNS
    for name, column in predictions.extras.items():
        if column.ndim == 1 and name.isidentifier() and name not in parameters.values():
            columns.setdefault(name, column)
    return columns


def _by_edge(prefix: str, values: np.ndarray) -> Columns:
    """Split (N, 4) values into the columns `<prefix>_left` to `<prefix>_bottom`."""
    return {f"{prefix}_{edge}": column for edge, column in zip(_EDGES, values.T, strict=True)}


def _evaluation_columns(report: Report, kept: np.ndarray) -> Columns:
    """Return the verdicts and scores of all N detections. `kept` masks those that have any."""
    results = detection_results(report)
    results["wrong"] = results["not_ignored"] & ~results["correct"]
    columns = {"partition": np.where(kept, "ignored", "below_threshold").astype(object)}
    columns |= {name: np.zeros(len(kept), bool) for name in ("wrong", "wrong_class")}
    columns |= {name: np.full(len(kept), np.nan) for name in ("iou", "energy_score", "nll")}
    for name, column in columns.items():
        column[results["row"]] = results[name]
    return columns
