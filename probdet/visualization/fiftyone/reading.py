"""From a FiftyOne dataset or view back to `GroundTruth` and `Predictions`.

What the App has no use for, such as covariances and a mixture's parameters, is kept in attributes
that are not declared, so that the App does not list them.
"""

import json
from collections.abc import Container
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np

from probdet.errors import InputError
from probdet.structures import Classes, GroundTruth, Images, Metadata, Predictions
from probdet.structures.boxes import area, from_xywh
from probdet.structures.class_alignment import with_classes
from probdet.structures.columns import id_array, positions
from probdet.visualization.fiftyone.documents import HIDDEN_PREFIX, Columns

_ID_FIELDS = ("image_id", "coco_id", "open_images_id")
_EXTRA_PREFIX = "extra_"


def hidden_columns(predictions: Predictions) -> Columns:
    """Return the attributes that `read_predictions` needs, beside the boxes and their scores."""
    columns = {
        "image_id": predictions.image_id,
        "category_id": predictions.category_id,
        "covariance": predictions.covariance,
        "probs": predictions.probs,
        "row": np.arange(len(predictions)),
    }
    columns |= {_EXTRA_PREFIX + name: column for name, column in predictions.extras.items()}
    return {HIDDEN_PREFIX + name: column for name, column in columns.items() if column is not None}


def save_description(dataset: Any, field: str, metadata: Metadata, hidden: Columns) -> None:
    """Keep the metadata, and the names, types and shapes of the hidden columns, in the dataset."""
    description = {
        "metadata": replace(metadata, images=None).to_dict(),
        "columns": list(hidden),
        # Lists lose their type, and an empty view's lose their shape too.
        "layouts": {name: (column.dtype.str, column.shape[1:]) for name, column in hidden.items()},
    }
    dataset.info[HIDDEN_PREFIX + field] = json.dumps(description)
    dataset.save()


def read_predictions(samples: Any, field: str = "predictions") -> Predictions:
    """Read back what `add_predictions` wrote, with its box distribution.

    Args:
        samples: a dataset, or a view of one.
        field: the predictions' field.

    Returns:
        The detections that `samples` holds, in their original order.

    Example:
        >>> low, high = read_predictions(dataset).distribution.interval(0.9)  # doctest: +SKIP
    """
    if HIDDEN_PREFIX + field not in samples.info:
        raise InputError(f"The field {field!r} was not written by probdet.")
    description = json.loads(samples.info[HIDDEN_PREFIX + field])
    images, source = images_of(samples), f"the field {field}"
    attributes, image, boxes = _read_detections(
        samples, field, images, ["confidence", *description["columns"]]
    )
    if None in attributes[HIDDEN_PREFIX + "row"]:
        raise InputError(f"The field {field!r} has boxes that were added by hand; filter them out.")

    columns = {}
    for name in description["columns"]:
        # The first release stored no layouts.
        dtype, shape = description.get("layouts", {}).get(name, (None, None))
        column = np.array(attributes[name], dtype)
        if shape is not None:
            column = column.reshape(len(image), *shape)
        columns[name.removeprefix(HIDDEN_PREFIX)] = column
    covariance, probs = columns.get("covariance"), columns.get("probs")
    predictions = Predictions(
        image_id=id_array(attributes[HIDDEN_PREFIX + "image_id"]),
        category_id=id_array(attributes[HIDDEN_PREFIX + "category_id"]),
        score=np.array(attributes["confidence"], float),
        mean=boxes,
        covariance=None if covariance is None else covariance.reshape(-1, 4, 4),
        probs=probs.astype(np.float32) if probs is not None and probs.ndim == 2 else None,
        extras={
            name.removeprefix(_EXTRA_PREFIX): column
            for name, column in columns.items()
            if name.startswith(_EXTRA_PREFIX)
        },
        metadata=Metadata.from_dict(description["metadata"], source),
        source=source,
    )
    images = _with_detections_ids(images, image, predictions.image_id)
    return predictions[np.argsort(columns["row"])].with_metadata(images=images)


def read_ground_truth(
    samples: Any, field: str, images: Images | None = None, classes: Classes | None = None
) -> GroundTruth:
    """Read a `Detections` field as true boxes.

    Args:
        samples: a dataset, or a view of one.
        field: its objects are crowds if they have `iscrowd` or `IsGroupOf` set.
        images: the samples, in order. By default, `images_of(samples)`.
        classes: the model's classes, which may include some that no object has.

    Returns:
        The objects, in corners and pixels.
    """
    images = images or images_of(samples)
    attributes, image, boxes = _read_detections(
        samples, field, images, ["label", "area", "iscrowd", "IsGroupOf"]
    )
    labels = np.array(attributes["label"], object)
    class_names = sorted(set(labels))
    if classes is not None and set(class_names) <= set(classes.names):
        class_names = list(classes.names)
    areas = zip(attributes["area"], area(boxes), strict=True)
    return GroundTruth(
        image=image,
        label=positions(labels, np.array(class_names, object)),
        box=boxes,
        area=np.array([annotated or of_box for annotated, of_box in areas]),
        crowd=np.array([attributes["iscrowd"], attributes["IsGroupOf"]], bool).any(0),
        images=images,
        classes=Classes(tuple(range(len(class_names))), tuple(class_names)),
        source=f"the field {field}",
    )


def images_of(samples: Any, model_images: Images | None = None) -> Images:
    """Return the samples as a table of images, in order.

    Args:
        samples: a dataset, or a view of one.
        model_images: the images that a model saw. Where samples have no id field, one whose path
            ends in such an image's file name takes that image's id.
    """
    samples.compute_metadata()
    paths, widths, heights = samples.values(["filepath", "metadata.width", "metadata.height"])
    sizes = [width or 0 for width in widths], [height or 0 for height in heights]
    for id_field in _ID_FIELDS:
        if samples.has_field(id_field):
            names = samples.values("file_name") if samples.has_field("file_name") else paths
            return Images.of(samples.values(id_field), names, *sizes)

    id_by_name, numeric_ids = {}, False
    if model_images is not None:
        id_by_name = dict(zip(model_images.file_name, model_images.id.tolist(), strict=True))
        numeric_ids = model_images.id.dtype != object
    names = [_longest_known_ending(path, id_by_name) for path in paths]
    if len(set(names)) < len(names):
        raise InputError("Several samples have the same file name; give them an `image_id` field.")
    # The other samples get ids that no prediction has.
    ids = [
        id_by_name.get(name, -1 - row if numeric_ids else name) for row, name in enumerate(names)
    ]
    return Images.of(ids, names, *sizes)


def with_class_names(predictions: Predictions, dataset: Any) -> Predictions:
    """Give plain results the class names of a dataset that was imported from COCO."""
    if predictions.metadata.classes is not None:
        return predictions
    categories = sorted(dataset.info.get("categories", ()), key=lambda category: category["id"])
    if not categories:
        raise InputError(
            f"{predictions.source} names no classes; use `probdet convert --gt` first."
        )
    ids = tuple(category["id"] for category in categories)
    names = tuple(category["name"] for category in categories)
    return with_classes(predictions, Classes(ids, names), f"the dataset {dataset.name}")


def _longest_known_ending(path: str, known_names: Container[str]) -> str:
    """Return the longest run of a path's last parts that is a known name, or else the path."""
    parts = PurePath(path).parts
    endings = [PurePath(*parts[start:]).as_posix() for start in range(len(parts))]
    return next((ending for ending in endings if ending in known_names), endings[0])


def _with_detections_ids(images: Images, image: np.ndarray, image_id: np.ndarray) -> Images:
    """Give `images` the ids that their detections have, which may differ from the samples'.

    Args:
        image, image_id: (N,), each detection's row in `images`, and its id for that image.
    """
    if images.id.dtype == image_id.dtype:
        ids = images.id.tolist()
    else:  # images without detections get ids that no detection has
        ids = [f"#{row}" if image_id.dtype == object else -1 - row for row in range(len(images))]
    for row, detections_id in zip(image.tolist(), image_id.tolist(), strict=True):
        ids[row] = detections_id
    return images.replace(id=id_array(ids))


def _read_detections(
    samples: Any, field: str, images: Images, names: list[str]
) -> tuple[dict[str, list], np.ndarray, np.ndarray]:
    """Read the N labels of a `Detections` field.

    Returns:
        A list of N values for each attribute in `names`, the labels' (N,) rows in `images`, and
        their (N, 4) corners in pixels.
    """
    if not samples.has_field(f"{field}.detections"):
        raise InputError(f"The dataset has no Detections field {field!r}.")
    names = ["bounding_box", *names]
    nested = samples.values([f"{field}.detections.{name}" for name in names])
    counts = [len(boxes or ()) for boxes in nested[0]]
    attributes: dict[str, list] = {name: [] for name in names}
    for name, by_sample in zip(names, nested, strict=True):
        for values, count in zip(by_sample, counts, strict=True):
            attributes[name] += values or [None] * count

    image = np.repeat(np.arange(len(counts)), counts)
    pixels_per_unit = np.stack([images.width, images.height] * 2, 1)[image]
    xywh = np.reshape(attributes.pop("bounding_box"), (-1, 4)) * pixels_per_unit
    return attributes, image, from_xywh(xywh.round(9))
