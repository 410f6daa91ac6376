"""From a FiftyOne dataset or view back to `GroundTruth` and `Predictions`."""

import json
from pathlib import PurePath
from typing import Any

import numpy as np

from probdet.errors import InputError
from probdet.structures import Classes, GroundTruth, Images, Metadata, Predictions
from probdet.structures.boxes import area, from_xywh
from probdet.structures.class_alignment import with_classes
from probdet.structures.columns import id_array, positions

_ID_FIELDS = ("image_id", "coco_id", "open_images_id")
_CORE = ("image_id", "category_id", "covariance", "probs")


def stored_columns(predictions: Predictions) -> dict[str, np.ndarray]:
    """What reading back needs. These attributes are not declared, so the App does not list them."""
    columns = {name: getattr(predictions, name) for name in _CORE}
    columns |= {"row": np.arange(len(predictions))} | {
        f"extra_{k}": v for k, v in predictions.extras.items()
    }
    return {f"probdet_{name}": column for name, column in columns.items() if column is not None}


def images_of(samples: Any, seen: Images | None = None) -> Images:
    """The samples as images. Those whose path ends in a name in `seen` take that image's id."""
    samples.compute_metadata()
    paths, width, height = samples.values(["filepath", "metadata.width", "metadata.height"])
    sizes = ([value or 0 for value in side] for side in (width, height))
    if field := next((name for name in _ID_FIELDS if samples.has_field(name)), None):
        names = samples.values("file_name") if samples.has_field("file_name") else paths
        return Images.of(samples.values(field), names, *sizes)
    known = {} if seen is None else dict(zip(seen.file_name, seen.id.tolist(), strict=True))
    tails = (
        [PurePath(*parts[i:]).as_posix() for i in range(len(parts))]
        for parts in (PurePath(p).parts for p in paths)
    )
    names = [next((tail for tail in own if tail in known), own[0]) for own in tails]
    if len(set(names)) < len(names):
        raise InputError("Several samples have the same file name; give them an `image_id` field.")
    # The others get ids that no prediction has.
    numeric = seen is not None and seen.id.dtype != object
    return Images.of(
        [known.get(n, -1 - i if numeric else n) for i, n in enumerate(names)], names, *sizes
    )


def named(predictions: Predictions, dataset: Any) -> Predictions:
    """Plain results take their class names from a dataset that was imported from COCO."""
    if predictions.metadata.classes is not None:
        return predictions
    if not (categories := sorted(dataset.info.get("categories", ()), key=lambda c: c["id"])):
        raise InputError(
            f"{predictions.source} names no classes; use `probdet convert --gt` first."
        )
    classes = Classes(*(tuple(category[key] for category in categories) for key in ("id", "name")))
    return with_classes(predictions, classes, f"the dataset {dataset.name}")


def _labels(
    samples: Any, field: str, images: Images, names: list[str]
) -> tuple[dict[str, list], np.ndarray, np.ndarray]:
    """These attributes of the field's detections, their image rows, and their corners in pixels."""
    if not samples.has_field(f"{field}.detections"):
        raise InputError(f"The dataset has no Detections field {field!r}.")
    boxes, *others = samples.values(
        [f"{field}.detections.{name}" for name in ("bounding_box", *names)]
    )
    counts = [len(own or ()) for own in boxes]

    def flat(by_image: list) -> list:
        return [
            x for own, count in zip(by_image, counts, strict=True) for x in own or [None] * count
        ]

    image = np.repeat(np.arange(len(counts)), counts)
    xywh = (
        np.array(flat(boxes)).reshape(-1, 4) * np.stack([images.width, images.height] * 2, 1)[image]
    )
    return dict(zip(names, map(flat, others), strict=True)), image, from_xywh(xywh.round(9))


def read_ground_truth(
    samples: Any, field: str, images: Images | None = None, classes: Classes | None = None
) -> GroundTruth:
    """A `Detections` field. `classes` adds those that the model knows but no object has."""
    images = images or images_of(samples)
    labels, image, box = _labels(samples, field, images, ["label", "area", "iscrowd", "IsGroupOf"])
    names = np.array(labels["label"], object)
    everything = sorted(set(names))
    if classes is not None and set(everything) <= set(classes.names):
        everything = list(classes.names)
    return GroundTruth(
        image=image,
        label=positions(names, np.array(everything, object)),
        box=box,
        area=np.array([given or own for given, own in zip(labels["area"], area(box), strict=True)]),
        crowd=np.array([labels["iscrowd"], labels["IsGroupOf"]], bool).any(0),
        images=images,
        classes=Classes(tuple(range(len(everything))), tuple(everything)),
        source=f"the field {field}",
    )


def read_predictions(samples: Any, field: str = "predictions") -> Predictions:
    """What `add_predictions` wrote, in its order, as far as a view still holds it."""
    if f"probdet_{field}" not in samples.info:
        raise InputError(f"The field {field!r} was not written by probdet.")
    stored = json.loads(samples.info[f"probdet_{field}"])
    images = images_of(samples)
    labels, image, mean = _labels(samples, field, images, ["confidence", *stored["columns"]])
    if None in labels["probdet_row"]:
        raise InputError(f"The field {field!r} has boxes that were added by hand; filter them out.")
    columns = {key.removeprefix("probdet_"): values for key, values in labels.items()}
    image_id = id_array(columns["image_id"])
    # The predictions' own ids, where they differ from the samples'.
    ids = dict(zip(image.tolist(), image_id.tolist(), strict=True))
    spare = images.id.tolist() if images.id.dtype == image_id.dtype else None
    spare = spare or [f"#{i}" if image_id.dtype == object else -1 - i for i in range(len(images))]
    images = images.replace(id=id_array([ids.get(i, other) for i, other in enumerate(spare)]))
    metadata = Metadata.from_dict(stored["metadata"], f"the field {field}")
    covariance = np.reshape(columns["covariance"], (-1, 4, 4)) if "covariance" in columns else None
    extras = {k: np.array(v) for k, v in columns.items() if k.startswith("extra_")}
    found = Predictions(
        image_id=image_id,
        category_id=id_array(columns["category_id"]),
        score=np.array(columns["confidence"], float),
        mean=mean,
        covariance=covariance,
        probs=np.array(columns["probs"], np.float32) if len(image) and "probs" in columns else None,
        extras={name.removeprefix("extra_"): column for name, column in extras.items()},
        metadata=metadata,
        source=f"the field {field}",
    )
    return found[np.argsort(columns["row"])].with_metadata(images=images)
