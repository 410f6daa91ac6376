"""Predictions, their uncertainty and their evaluation, as fields of a dataset."""

import json
from dataclasses import replace
from typing import Any

import fiftyone as fo
import numpy as np

import probdet
from probdet.distributions import gaussian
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
    sizes_of,
    to_values,
    write_labels,
)
from probdet.visualization.regions import corner_ellipses, shown_region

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

    Samples are matched by file name, or else by an `image_id` or `coco_id` field. With `gt_field`,
    the predictions are evaluated against it and its missed objects get `<field>_missed`.
    """
    if taken := [name for name in dataset.get_field_schema() if name in views.field_names(field)]:
        raise InputError(f"The dataset already has a field {taken[0]}; choose another `field`.")
    predictions = reading.named(probdet.read_predictions(predictions), dataset)
    images = reading.images_of(dataset, predictions.metadata.images)
    image = image_index(images, predictions, f"the dataset {dataset.name}")
    report = None
    if gt_field:
        gt = reading.read_ground_truth(dataset, gt_field, images, predictions.metadata.classes)
        report = probdet.evaluate(gt, predictions, score_threshold=score_threshold)
        lengths = np.bincount(gt.image, minlength=len(images))
        missed = np.split(missed_objects(report, gt), np.cumsum(lengths)[:-1])
        path = f"{gt_field}.detections.{field}_missed"
        declare(dataset, path, missed[0])
        dataset.set_values(path, [own.tolist() for own in missed])
    write_predictions(dataset, images, predictions, image, field, report, gt_field, score_threshold)
    return report


def evaluate(samples: Any, field: str, gt_field: str, **options: Any) -> Report:
    """Evaluate a field that `add_predictions` wrote, on a dataset or a view. Changes nothing."""
    predictions = reading.read_predictions(samples, field)
    gt = reading.read_ground_truth(
        samples, gt_field, predictions.metadata.images, predictions.metadata.classes
    )
    return probdet.evaluate(gt, predictions, **options)


def missed_objects(report: Report, gt: GroundTruth) -> np.ndarray:
    """A mask over `gt`, which has the images that evaluation left out as well."""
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
    """`images` are the samples', in order, and `image` is each detection's row among them."""
    given = DEFAULT_THRESHOLD if score_threshold is None else score_threshold
    threshold = (report.score_threshold or 0.0) if report else given
    sample_ids, sizes = dataset.values("id"), sizes_of(images, image)
    shown = _shown_columns(predictions, threshold, report)
    stored = {
        "bounding_box": relative_boxes(predictions.mean, sizes),
        **reading.stored_columns(predictions),
    }
    write_labels(dataset, sample_ids, field, fo.Detections, image, shown | stored)

    if predictions.covariance is not None:
        kept, region = shown["kept"], shown_region(predictions.metadata)
        points = corner_ellipses(
            predictions.mean[kept], predictions.covariance[kept], region.radius
        )
        overlay = {name: column[kept] for name, column in shown.items() if name in views.FILTERED}
        overlay["region"] = np.full(kept.sum(), region.name, object)
        overlay["points"] = (points / sizes[kept, None, None]).clip(0, 1).round(4)
        overlay["closed"], overlay["filled"] = np.ones(kept.sum(), bool), np.zeros(kept.sum(), bool)
        write_labels(
            dataset, sample_ids, f"{field}_uncertainty", fo.Polylines, image[kept], overlay
        )

    if len(predictions) and "embedding" in predictions.extras:
        _add_similarity(dataset, field, predictions.extras["embedding"], image)
    for name, column in views.summaries(shown, image, images, report).items():
        declare(dataset, f"{field}_{name}", column)
        dataset.set_values(f"{field}_{name}", to_values(column))
    metadata = replace(predictions.metadata, images=None).to_dict()
    dataset.info[f"probdet_{field}"] = json.dumps(
        {"metadata": metadata, "columns": list(stored)[1:]}
    )
    dataset.save()
    views.save_views(dataset, field, gt_field, shown)


def _add_similarity(
    dataset: fo.Dataset, field: str, embedding: np.ndarray, image: np.ndarray
) -> None:
    """So that the App can sort objects by their likeness to a selected one. It loads no model."""
    from fiftyone import brain

    rows = zip(dataset.values("id"), rows_by_group(image, len(dataset)), strict=True)
    vectors = {sample: embedding[own] for sample, own in rows if len(own)}
    brain.compute_similarity(
        dataset,
        patches_field=field,
        embeddings=vectors,
        brain_key=f"{field}_similarity",
        backend="sklearn",
        progress=False,
    )


def _shown_columns(p: Predictions, threshold: float, report: Report | None) -> Columns:
    columns = {"label": p.class_name, "confidence": p.score, "kept": p.score >= threshold}
    if p.covariance is not None and p.sigma is not None:
        columns["entropy"] = gaussian.entropy(gaussian.cholesky(p.covariance))
        columns |= {f"sigma_{edge}": sigma for edge, sigma in zip(_EDGES, p.sigma.T, strict=True)}
    if p.probs is not None:
        columns["class_entropy"] = class_entropy(p.probs, p.metadata.activation == "softmax")
    columns |= {
        k: v for k, v in p.extras.items() if v.ndim == 1 and k.isidentifier() and k not in columns
    }
    if report is not None:
        found = detection_results(report)
        blank = {
            "partition": np.where(columns["kept"], "ignored", "below_threshold").astype(object)
        }
        blank["wrong_class"] = np.zeros(len(p), bool)
        blank |= {name: np.full(len(p), np.nan) for name in ("iou", "energy_score", "nll")}
        for name, column in blank.items():
            column[found["row"]] = found[name]
        columns |= blank
    return columns
