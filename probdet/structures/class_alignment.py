"""Joining a model's classes to those of the ground truth."""

from collections.abc import Mapping

import numpy as np

from probdet.errors import InputError, first_few
from probdet.structures.coco_classes import COCO_CLASSES, in_coco_classes, plain_name
from probdet.structures.columns import positions
from probdet.structures.ground_truth import Classes, GroundTruth
from probdet.structures.predictions import Predictions
from probdet.structures.validation import refuse_rows


def align_classes(
    gt: GroundTruth, predictions: Predictions, renamed: Mapping[str, str]
) -> tuple[GroundTruth, np.ndarray, np.ndarray | None, tuple[str, ...]]:
    """The ground truth to score against, each detection's label (or -1), class vectors, notes."""
    classes, notes = model_classes(gt, predictions), []
    label = class_index(predictions, classes, gt.source)
    if gt.rules.maps_to_coco and classes != gt.classes and _is_coco(classes) and not renamed:
        gt = in_coco_classes(gt, classes)
        notes.append("Open Images' classes are mapped to COCO's by name.")
    if classes.names == gt.classes.names and not renamed:
        return gt, label, predictions.probs, tuple(notes)

    target = _by_name(classes, gt, renamed, predictions.source)
    if dropped := np.count_nonzero(target[label] < 0):
        names = first_few(classes.names[i] for i in np.unique(label[target[label] < 0]))
        notes.append(f"Left out {dropped} detections of classes that are not annotated: {names}.")
    probs = None if predictions.probs is None else _reorder(predictions.probs, target, gt.classes)
    return gt, target[label], probs, tuple(notes)


def model_classes(gt: GroundTruth, predictions: Predictions) -> Classes:
    """The model's classes: as it names them, or else what its category ids must mean."""
    if predictions.metadata.classes is not None:
        return predictions.metadata.classes
    ids = predictions.category_id
    if gt.rules.maps_to_coco and ids.dtype != object and len(ids):
        return COCO_CLASSES  # Open Images has no numeric ids of its own
    if ids.dtype == object and set(ids) <= set(gt.classes.names) - set(gt.classes.ids):
        return Classes(gt.classes.names, gt.classes.names)
    return gt.classes


def class_index(predictions: Predictions, classes: Classes, owner: str) -> np.ndarray:
    """Each detection's index in `classes`, once its id and class vector are seen to fit them."""
    label = positions(predictions.category_id, classes.id_column)
    if (label < 0).any():
        unknown = predictions.category_id[label < 0]
        raise unknown_ids("category", unknown, classes.id_column, predictions, owner)
    _check_class_vectors(predictions, classes)
    return label


def _is_coco(classes: Classes) -> bool:
    return set(classes.names) <= set(COCO_CLASSES.names)


def _check_class_vectors(predictions: Predictions, classes: Classes) -> None:
    probs, count = predictions.probs, len(classes)
    if probs is None or not len(probs):
        return
    where = f"{predictions.source}, record"
    if probs.shape[1] not in (count, count + 1):
        raise InputError(
            f"{where} 0: cls_prob has length {probs.shape[1]}, but {count} classes need {count} "
            f"sigmoid values, or {count + 1} softmax values with background last."
        )
    if probs.shape[1] > count:
        total = np.einsum("nk->n", probs)
        problem = f"cls_prob has {count + 1} values, as a softmax does, but they do not sum to 1."
        refuse_rows(abs(total - 1) > 0.05, where, problem)


def _by_name(
    classes: Classes, gt: GroundTruth, renamed: Mapping[str, str], source: str
) -> np.ndarray:
    index = {plain_name(name): label for label, name in enumerate(gt.classes.names)}
    if len(index) < len(gt.classes):
        raise InputError(f"{gt.source} repeats a class name, so {source} cannot be joined by name.")
    wrong = [
        a for a, b in renamed.items() if a not in classes.names or b and plain_name(b) not in index
    ]
    if wrong:
        raise InputError(f"--class-map {wrong[0]}={renamed[wrong[0]]}: there is no such class.")
    target = np.array(
        [index.get(plain_name(renamed.get(name, name)), -1) for name in classes.names]
    )
    ours = [n for n, t in zip(classes.names, target, strict=True) if t < 0 and n not in renamed]
    theirs = [gt.classes.names[label] for label in np.setdiff1d(gt.label, target)]
    if ours and (theirs or (target < 0).all()):  # perhaps one class under two names
        raise InputError(
            f"{source} has the classes {first_few(ours)}, which {gt.source} lacks; that has "
            f"{first_few(theirs or gt.classes.names)}. Join them with --class-map MODEL_NAME=NAME, "
            "or leave one out with MODEL_NAME=."
        )
    return target


def _reorder(probs: np.ndarray, target: np.ndarray, classes: Classes) -> np.ndarray:
    """Under a softmax, classes that the ground truth lacks become background."""
    softmax = probs.shape[1] > len(target)
    result = np.zeros((len(classes) + softmax, len(probs)), np.float32)
    combine = np.add if softmax else np.maximum
    for column, label in enumerate([*target, -1] if softmax else target):
        if softmax or label >= 0:
            combine(result[label], probs[:, column], out=result[label])
    return result.T.clip(max=1)


def unknown_ids(
    kind: str, unknown: np.ndarray, known: np.ndarray, predictions: Predictions, owner: str
) -> InputError:
    ids = list(dict.fromkeys(unknown.tolist()))
    if (unknown.dtype == object) != (known.dtype == object):
        cause = "The ids are numbers on one side and strings on the other; write them alike."
    elif kind == "category":
        cause = "The file may hold class indices instead of category ids, or be of another dataset."
    else:
        cause = "The predictions may be of another split or dataset."
    return InputError(
        f"{predictions.source} has {len(ids)} {kind} ids that are not in {owner}: "
        f"{first_few(ids)} (it has {first_few(known.tolist(), 3)}). {cause}"
    )


def with_classes(predictions: Predictions, classes: Classes, owner: str) -> Predictions:
    """Predictions that name their classes, which are `owner`'s, and their kind of class vector."""
    probs = predictions.probs
    class_index(predictions, classes, owner)
    activation = None
    if probs is not None:
        activation = "softmax" if probs.shape[1] > len(classes) else "sigmoid"
    return predictions.with_metadata(classes=classes, activation=activation)
