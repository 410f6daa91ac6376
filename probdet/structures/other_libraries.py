"""One image's boxes as other libraries hold them, turned into the arguments of `from_arrays`.

Objects are taken apart by their attributes and keys, so none of those libraries is imported here.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probdet.errors import InputError
from probdet.structures.columns import id_array

Arguments = dict[str, Any]
ClassNames = Sequence[str] | Mapping[int, str]


def as_array(values: Any, name: str, shape: tuple[int, ...], dtype: Any = np.float64) -> np.ndarray:
    """Return a copy of a list, an array or a tensor, once it is seen to have the right shape.

    Args:
        name: the argument's name, for the message.
        shape: -1 stands for any length.
    """
    values = getattr(values, "tensor", values)  # Detectron2's `Boxes`
    if hasattr(values, "detach"):  # NumPy has no bfloat16, and cannot read a GPU's memory
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
        values = values.numpy()
    try:
        array = np.array(values, dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` is not an array of numbers ({error}).") from None
    if array.shape == (0,):
        array = array.reshape(0, *(max(length, 0) for length in shape[1:]))
    lengths = zip(shape, array.shape, strict=False)
    if array.ndim != len(shape) or any(wanted not in (-1, given) for wanted, given in lengths):
        wanted = ", ".join("N" if length < 0 else str(length) for length in shape)
        raise InputError(f"`{name}` must have the shape ({wanted}), but has {array.shape}.")
    return array


def as_ids(labels: Any, count: int) -> np.ndarray:
    """Return (count,) class ids or names. Whole numbers may come as floats, as YOLO's do."""
    values = as_array(labels, "labels", (count,), object).tolist()
    return id_array([v.item() if hasattr(v, "item") else v for v in values], "`labels`")


def as_corners(boxes: Any, image_size: tuple[int, int] | None) -> np.ndarray:
    """Return (N, 4) corners in pixels, and refuse numbers that cannot be those."""
    corners = as_array(boxes, "boxes", (-1, 4))
    if (inverted := (corners[:, 2:] < corners[:, :2]).any(1)).any():
        raise InputError(
            f"`boxes`, row {inverted.argmax()}: {corners[inverted][0].tolist()} ends before it "
            "starts. Give corners (x1, y1, x2, y2), not a width and a height."
        )
    if corners.any() and abs(corners).max() <= 1.5 and max(image_size or (3, 3)) > 2:
        raise InputError(
            "`boxes` are fractions of the image. Multiply them by its width and height."
        )
    return corners


def as_size(image_size: Any) -> tuple[int, int] | None:
    """Return (width, height) in whole pixels, if it is given."""
    if image_size is None:
        return None
    size = as_array(image_size, "image_size", (2,))
    if not (np.isfinite(size) & (size >= 1)).all():
        raise InputError(f"`image_size` must be (width, height) in pixels, not {size.tolist()}.")
    return round(size[0]), round(size[1])


def detectron2_detections(output: Any) -> Arguments:
    """Take apart `Instances`, or the dictionary that holds them under "instances"."""
    instances = output["instances"] if isinstance(output, Mapping) else output
    names = {"boxes": "pred_boxes", "scores": "scores", "labels": "pred_classes"}
    optional = {"covariances": "pred_covariances", "probs": "pred_probs"}
    arguments = _renamed(instances.get_fields(), names, optional)
    return arguments | {"image_size": instances.image_size[::-1]}


def detectron2_objects(item: Any) -> Arguments:
    """Take apart `Instances`, or the dictionary that holds them under "instances"."""
    instances = item["instances"] if isinstance(item, Mapping) else item
    arguments = _renamed(instances.get_fields(), {"boxes": "gt_boxes", "labels": "gt_classes"})
    return arguments | {"image_size": instances.image_size[::-1]}


def dictionary_detections(output: Mapping[str, Any]) -> Arguments:
    """Take apart a result of torchvision's or transformers'. Zero-shot models name their labels."""
    labels = "text_labels" if output.get("text_labels") is not None else "labels"
    return _renamed(output, {"boxes": "boxes", "scores": "scores", "labels": labels})


def torchvision_objects(target: Mapping[str, Any]) -> Arguments:
    """Take apart a training target, whose boxes may be `BoundingBoxes` in any format."""
    arguments = _renamed(target, {"boxes": "boxes", "labels": "labels"}, {"crowd": "iscrowd"})
    if hasattr(boxes := target["boxes"], "canvas_size"):
        arguments["boxes"] = _corners_from(boxes, boxes.format.name)
        arguments["image_size"] = boxes.canvas_size[::-1]
    return arguments


def transformers_objects(labels: Mapping[str, Any]) -> Arguments:
    """Take apart an image processor's "labels", whose boxes are relative centres and sizes."""
    names = {"boxes": "boxes", "labels": "class_labels", "image_size": "orig_size"}
    arguments = _renamed(labels, names, {"crowd": "iscrowd"})
    size = as_array(arguments["image_size"], "orig_size", (2,))[::-1]
    corners = _corners_from(arguments["boxes"], "CXCYWH") * np.tile(size, 2)
    return arguments | {"boxes": corners, "image_size": size}


def supervision_boxes(detections: Any) -> Arguments:
    """Take the boxes and the class ids of `supervision.Detections`, or else their class names."""
    labels = (
        detections.data.get("class_name") if detections.class_id is None else detections.class_id
    )
    if labels is None and len(detections):
        raise InputError("The `detections` have no `class_id`; set it, to 0 if there is one class.")
    return {"boxes": detections.xyxy, "labels": [] if labels is None else labels}


def _corners_from(boxes: Any, layout: str) -> np.ndarray:
    """Return the (N, 4) corners of boxes in a layout that torchvision's `BoundingBoxes` names."""
    if layout not in ("XYXY", "XYWH", "CXCYWH"):
        raise InputError(f"The boxes are {layout}, but only boxes along the axes can be scored.")
    first, second = np.hsplit(as_array(boxes, "boxes", (-1, 4)), 2)
    if layout == "XYWH":
        return np.hstack([first, first + second])
    if layout == "CXCYWH":
        return np.hstack([first - second / 2, first + second / 2])
    return np.hstack([first, second])


def _renamed(
    fields: Mapping[str, Any], required: dict[str, str], optional: dict[str, str] | None = None
) -> Arguments:
    if missing := [name for name in required.values() if name not in fields]:
        raise InputError(f"There is no {missing[0]!r} among the fields {list(fields)}.")
    names = required | (optional or {})
    return {ours: fields[theirs] for ours, theirs in names.items() if theirs in fields}
