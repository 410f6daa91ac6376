"""Which class each output of a stock detector stands for.

Detectron2's weights name no classes, and a dataset may list them in another order than the one that
the detector learned. So the detector is run on a few images, and its matches decide.
"""

import logging
import math
from dataclasses import replace

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from scipy.optimize import linear_sum_assignment

from probdet.engine.datasets import Dataset
from probdet.engine.head_fit import detect_on, match_any_class
from probdet.errors import InputError, first_few
from probdet.evaluation.matching.partitions import TRUE_POSITIVE
from probdet.inference.predictor import Predictor
from probdet.modeling.weights.loading import Weights, build_detector
from probdet.structures import Classes, GroundTruth, Metadata
from probdet.structures.coco_classes import COCO_CLASSES, plain_name
from probdet.structures.columns import rows_by_group

logger = logging.getLogger(__name__)

_IMAGES_PER_CLASS = 12
_MAX_IMAGES = 200
_AGREEMENT = 0.5  # the share of matches below which the user is warned

# The layers that have one block of outputs for each class, the background's coming last.
_RCNN_SCORES = "roi_heads.box_predictor.cls_score."
_RCNN_BOXES = "roi_heads.box_predictor.bbox_pred."
_DETR_SCORES = "classifier."
_RETINANET_SCORES = "head.cls_score."


def name_classes(
    cfg: CfgNode, weights: Weights, dataset: Dataset, will_train: bool
) -> tuple[Weights, Classes | None]:
    """Find out the classes of a whole detector's weights that name none.

    Args:
        cfg: describes the detector.
        weights: weights without classes. A backbone's are returned as they are.
        dataset: annotated images of what the detector knows.
        will_train: whether the detector goes on learning, and so must take the dataset's order.

    Returns:
        The weights to load, and the classes that they predict, or None if that is not known.
    """
    count, classes = class_count(weights), dataset.gt.classes
    if count is None or count < len(classes) or (will_train and count != len(classes)):
        return weights, None
    votes = count_votes(cfg, weights, dataset, count, sample_images(dataset.gt))
    if votes is None:
        return weights, None
    votes = comm.all_gather(votes)[0]  # devices may round differently, but must agree
    labels = np.arange(len(classes))
    outputs = outputs_of_classes(votes[: len(classes)], labels)
    if count == len(COCO_CLASSES):
        in_coco = _coco_outputs(classes)
        coco_votes = votes[in_coco, labels][in_coco >= 0].sum()
        if count == len(classes) and (in_coco >= 0).all():
            outputs = outputs_of_classes(votes, in_coco)
        elif count > len(classes) and coco_votes >= votes[outputs, labels].sum():
            logger.info("%s has 80 classes, which are taken to be COCO's.", weights.source)
            return weights, COCO_CLASSES

    named = _in_model_order(classes, outputs, count)
    agreeing, total = votes[outputs, labels].sum(), votes.sum()
    if (outputs != labels).any():
        logger.warning(
            "%s has its classes in another order than %s: %s, as %d of %d matches show.",
            *(weights.source, dataset.gt.source, first_few(named.names, 20), agreeing, total),
        )
    elif agreeing <= _AGREEMENT * total and not will_train:
        logger.warning(
            "The classes of %s are taken to be %s, but only %d of %d matches confirm that.",
            *(weights.source, first_few(named.names, 20), agreeing, total),
        )
    if will_train:
        return with_mixed_classes(weights, np.eye(count)[outputs]), classes
    return weights, named


def class_count(weights: Weights) -> int | None:
    """Return how many classes the weights predict, or None if they have no classifier."""
    state = weights.state
    for layer in (_RCNN_SCORES, _DETR_SCORES):
        if f"{layer}bias" in state:
            return len(state[f"{layer}bias"]) - 1
    if f"{_RETINANET_SCORES}bias" in state and "head.bbox_pred.bias" in state:
        anchors = len(state["head.bbox_pred.bias"]) // 4
        return len(state[f"{_RETINANET_SCORES}bias"]) // anchors
    return None


def outputs_of_classes(votes: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the order that the matches show, leaving the expected one only on clear evidence.

    Args:
        votes: (K, K) how many objects of each class (column) each output (row) has detected.
        expected: (K,) the output that each class is assumed to have.

    Returns:
        (K,) the output of each class.

    Example:
        >>> outputs_of_classes(np.array([[0, 9], [8, 1]]), np.arange(2)).tolist()
        [1, 0]
    """
    votes = votes[expected]
    # A bonus of less than one vote in all settles ties in favour of the expected order.
    best = linear_sum_assignment(votes.T + np.eye(len(votes)) / (len(votes) + 1), maximize=True)[1]
    order, unvisited = np.arange(len(votes)), set(range(len(votes)))
    while unvisited:  # each cycle of the permutation is accepted or rejected on its own
        cycle = [unvisited.pop()]
        while best[cycle[-1]] in unvisited:
            cycle.append(best[cycle[-1]])
            unvisited.remove(cycle[-1])
        moved, kept = votes[best[cycle], cycle].sum(), votes[cycle, cycle].sum()
        # The gain must be large, and two standard deviations above that of tossing coins.
        if moved > 2 * kept and moved - kept >= 2 * math.sqrt(moved + kept):
            order[cycle] = best[cycle]
    return expected[order]


def count_votes(
    cfg: CfgNode,
    weights: Weights,
    dataset: Dataset,
    count: int,
    rows: np.ndarray,
    min_score: float = 0.0,
) -> np.ndarray | None:
    """Run a detector, and count which of its outputs find the objects of each class.

    Args:
        cfg: describes the detector.
        weights: its weights.
        dataset: annotated images with K classes.
        count: how many classes the weights predict.
        rows: the images to run it on.
        min_score: the least score of a detection that counts.

    Returns:
        (count, K) numbers of true positives, or None if the weights do not fit the detector.
    """
    plain = cfg.clone()
    plain.PROBDET.LOSS, plain.PROBDET.EMBEDDING.DIM = "none", 0
    plain.PROBDET.HARDNESS = plain.PROBDET.LOGIT_VARIANCE = False
    numbered = Classes(tuple(range(count)), tuple(map(str, range(count))))
    model = build_detector(plain, numbered)
    try:
        weights.load_into(model)
    except InputError:  # loading them into the run's own model decides whether that will do
        return None
    predictor = Predictor.of(model, plain, Metadata(numbered))
    votes = np.zeros((count, len(dataset.gt.classes)), np.int64)
    for _, detections, objects in detect_on(predictor, dataset, rows):
        detections = detections[detections.score >= min_score]
        matches = match_any_class(detections, objects)
        matches = matches[matches.partition[:, 0] == TRUE_POSITIVE]
        pairs = detections.label.numpy()[matches.detection], objects.label[matches.object]
        np.add.at(votes, pairs, 1)
    return votes


def sample_images(gt: GroundTruth, per_class: int = _IMAGES_PER_CLASS) -> np.ndarray:
    """Return the rows of a few images of each class, taking the classes in turn."""
    objects, rng = gt[~gt.crowd], np.random.default_rng(0)
    by_class = [
        rng.permutation(np.unique(objects.image[rows])).tolist()
        for rows in rows_by_group(objects.label, len(gt.classes))
    ]
    in_turn = [row for n in range(per_class) for rows in by_class for row in rows[n : n + 1]]
    return np.array(list(dict.fromkeys(in_turn))[:_MAX_IMAGES], np.int64)


def _coco_outputs(classes: Classes) -> np.ndarray:
    """Return each class's place among COCO's, by name, or -1."""
    places = {plain_name(name): place for place, name in enumerate(COCO_CLASSES.names)}
    return np.array([places.get(plain_name(name), -1) for name in classes.names])


def _in_model_order(classes: Classes, outputs: np.ndarray, count: int) -> Classes:
    """Return `count` classes. A model that was trained with too many has unused ones at the end."""
    labels = np.argsort(outputs)
    ids, names = [classes.ids[i] for i in labels], [classes.names[i] for i in labels]
    for output in range(len(classes), count):
        names.append(f"unused_{output}")
        ids.append(names[-1] if isinstance(ids[0], str) else max(map(int, ids)) + 1)
    return Classes(tuple(ids), tuple(names))


def with_mixed_classes(weights: Weights, mixing: np.ndarray) -> Weights:
    """Return weights with K classes, which the (K, C) `mixing` makes from their C classes."""
    state, count = dict(weights.state), mixing.shape[1]

    def mixed(blocks: torch.Tensor) -> torch.Tensor:
        """Mix the second axis of (anchors, C, ...) `blocks`."""
        return torch.einsum("kc,ac...->ak...", blocks.new_tensor(mixing), blocks).flatten(0, 1)

    for key, value in weights.state.items():
        if key.startswith((_RCNN_SCORES, _DETR_SCORES)):
            state[key] = torch.cat([mixed(value[None, :-1]), value[-1:]])
        elif key.startswith(_RETINANET_SCORES):
            state[key] = mixed(value.unflatten(0, (-1, count)))
        elif key.startswith(_RCNN_BOXES) and len(value) == 4 * count:
            state[key] = mixed(value.unflatten(0, (1, count, 4))).flatten(0, 1)
    return replace(weights, state=state)
