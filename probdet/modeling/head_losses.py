"""The losses of the Gaussian, embedding and hardness heads, on top of a detector's own."""

from typing import TYPE_CHECKING

import torch
from detectron2.structures import Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor

from probdet.gaussian import LOSSES
from probdet.modeling.passes import Matched, Trained, size_tensor
from probdet.modeling.precision import full_precision

if TYPE_CHECKING:
    from probdet.modeling.detector import GaussianDetector


def with_head_losses(
    model: "GaussianDetector", trained: Trained, targets: list[Instances]
) -> dict[str, Tensor]:
    losses, options = trained.losses, model.options
    if not (model.gaussian_head or model.hardness_head or model.embedding_head):
        return losses
    with full_precision(losses["loss_cls"]):
        matched = trained.matched()
        coded = matched.coded
        if model.gaussian_head is not None:  # the ordinary box loss gives way to this one
            share = annealed_share(get_event_storage().iter, options.ANNEAL_ITERS)
            loss = LOSSES[options.LOSS](coded.code, model.gaussian_head(coded), matched.target)
            losses["loss_box_reg"] = (1 - share) * losses["loss_box_reg"]
            losses["loss_gaussian"] = share * matched.box_weight * loss.sum()
        if model.embedding_head is not None:
            losses["loss_embedding"] = model.embedding_head.loss(
                coded.features, matched.label, options.EMBEDDING.WEIGHT, options.EMBEDDING.MARGIN
            )
        if model.hardness_head is not None:
            losses |= _hardness_losses(model, trained, matched, targets)
    return losses


def annealed_share(iteration: int, period: int) -> float:
    """From 0 to 1 over `period` iterations, slowly at first."""
    return 1.0 if iteration >= period else (100 ** (iteration / period) - 1) / 99


def _hardness_losses(
    model: "GaussianDetector", trained: Trained, matched: Matched, targets: list[Instances]
) -> dict[str, Tensor]:
    head, logits = model.hardness_head, matched.logits
    assert head is not None
    with torch.no_grad():
        sizes = (size_tensor(target.image_size, model.device) for target in targets)
        found = [
            model.detections(model.finish(proposed, size, torch.ones_like(size)), size)
            for proposed, size in zip(trained.proposed(), sizes, strict=True)
        ]
        probs = logits.sigmoid() if model.activation == "sigmoid" else logits.softmax(1)
        weights = head.weights(matched.coded.features, probs[:, : model.num_classes].amax(1))
    change = (weights - 1) @ model.class_losses(logits, matched.label)
    return {
        "loss_cls": trained.losses["loss_cls"] + matched.class_weight * change,
        "loss_hardness": head.loss(found, targets),
    }
