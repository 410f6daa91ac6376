"""Open Images' ground truth, expressed in COCO's classes."""

import numpy as np

from probdet.data.coco_classes import COCO_CLASSES
from probdet.data.ground_truth import Classes, GroundTruth, VerifiedLabels
from probdet.data.hierarchy import expanded_labels, lineages

_OPEN_IMAGES_NAME = {
    "cow": "cattle",
    "frisbee": "flying disc",
    "skis": "ski",
    "sports ball": "ball",
    "cup": "coffee cup",
    "donut": "doughnut",
    "potted plant": "houseplant",
    "dining table": "table",
    "tv": "television",
    "mouse": "computer mouse",  # Open Images' "Mouse" is the animal
    "remote": "remote control",
    "keyboard": "computer keyboard",
    "cell phone": "mobile phone",
    "microwave": "microwave oven",
    "hair drier": "hair dryer",
}
_NOT_IN_COCO = ("coffee table",)  # below a mapped class, Table, but not a dining table


def plain_name(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _counterparts(gt: GroundTruth, classes: Classes) -> dict[int, int]:
    """For the Open Images classes that are one of `classes`, which one."""
    index = {plain_name(name): label for label, name in enumerate(gt.classes.names)}
    found = (
        index.get(_OPEN_IMAGES_NAME.get(name, name), index.get(name)) for name in classes.names
    )
    return {label: target for target, label in enumerate(found) if label is not None}


def class_map(gt: GroundTruth, classes: Classes = COCO_CLASSES) -> np.ndarray:
    """For each Open Images class, the index in `classes` of its nearest mapped ancestor, or -1."""
    direct = _counterparts(gt, classes)
    direct |= {i: -1 for i, name in enumerate(gt.classes.names) if plain_name(name) in _NOT_IN_COCO}
    lines = lineages(gt.parents, len(gt.classes))
    return np.array([next((direct[a] for a in line if a in direct), -1) for line in lines], int)


def in_coco_classes(gt: GroundTruth, classes: Classes = COCO_CLASSES) -> GroundTruth:
    """Open Images' ground truth with only the objects and labels that COCO has a class for."""
    assert gt.verified is not None
    target, direct = class_map(gt, classes), _counterparts(gt, classes)
    present = gt.verified[gt.verified.present & (target[gt.verified.label] >= 0)]
    # "No man" does not mean "no person", so only the mapped class itself can be absent.
    image, label = np.divmod(expanded_labels(gt)[1], len(gt.classes))
    own = np.isin(label, list(direct))
    absent = VerifiedLabels(image[own], label[own], np.zeros(own.sum(), dtype=bool))
    verified = VerifiedLabels.concatenate([present, absent])

    objects = gt[target[gt.label] >= 0]
    return objects.replace(
        label=target[objects.label],
        classes=classes,
        verified=verified.replace(label=target[verified.label]),
        parents=(),
    )
