"""The optimizer and gradient clipping that a config asks for."""

import torch
from detectron2.config import CfgNode
from detectron2.solver import get_default_optimizer_params
from torch import Tensor, nn


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    solver = cfg.SOLVER
    heads = nn.ModuleList(part for name, part in model.named_children() if name != "backbone")
    groups = [
        group
        for part, multiplier in ((heads, 1.0), (model.backbone, solver.BACKBONE_MULTIPLIER))
        for group in get_default_optimizer_params(
            part,
            base_lr=solver.BASE_LR * multiplier,
            weight_decay=solver.WEIGHT_DECAY,
            weight_decay_norm=solver.WEIGHT_DECAY_NORM,
            bias_lr_factor=solver.BIAS_LR_FACTOR,
            weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
        )
    ]
    if solver.OPTIMIZER == "ADAMW":
        return torch.optim.AdamW(groups, solver.BASE_LR, foreach=True)
    return torch.optim.SGD(
        groups, solver.BASE_LR, solver.MOMENTUM, nesterov=solver.NESTEROV, foreach=True
    )


def clip_gradients(cfg: CfgNode, model: nn.Module) -> Tensor:
    """Clip as SOLVER.CLIP_GRADIENTS says, and return the whole gradient's norm before that."""
    clip = cfg.SOLVER.CLIP_GRADIENTS
    weights = [weight for weight in model.parameters() if weight.grad is not None]
    if clip.ENABLED and clip.CLIP_TYPE == "full_model":
        return nn.utils.clip_grad_norm_(weights, clip.CLIP_VALUE, clip.NORM_TYPE, foreach=True)
    norm = nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None], foreach=True)
    if clip.ENABLED and clip.CLIP_TYPE == "value":
        nn.utils.clip_grad_value_(weights, clip.CLIP_VALUE)
    for weight in weights if clip.ENABLED and clip.CLIP_TYPE == "norm" else ():
        nn.utils.clip_grad_norm_(weight, clip.CLIP_VALUE, clip.NORM_TYPE)
    return norm
