"""What the SOLVER keys describe: the optimiser, its schedule and the clipping of gradients."""

from functools import cache
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.solver import LRMultiplier, get_default_optimizer_params
from detectron2.utils import comm
from fvcore.common import param_scheduler as schedules
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from probdet.errors import InputError
from probdet.modeling import GaussianDetector


def scaled_to_processes(cfg: CfgNode, processes: int) -> CfgNode:
    """Return a copy of `cfg` whose schedule for SOLVER.REFERENCE_WORLD_SIZE suits `processes`."""
    cfg, reference = cfg.clone(), cfg.SOLVER.REFERENCE_WORLD_SIZE
    cfg.defrost()
    if reference < 0 or (reference and cfg.SOLVER.IMS_PER_BATCH % reference):
        raise InputError("SOLVER.IMS_PER_BATCH must be a multiple of SOLVER.REFERENCE_WORLD_SIZE.")
    if reference:
        cfg = DefaultTrainer.auto_scale_workers(cfg, processes)
        cfg.SOLVER.BASE_LR_END *= processes / reference
        if cfg.PROBDET.ANNEAL_ITERS > 0:
            cfg.PROBDET.ANNEAL_ITERS = round(cfg.PROBDET.ANNEAL_ITERS * reference / processes)
    return cfg


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Return the optimiser that SOLVER.OPTIMIZER names, with the backbone at its own rate."""
    solver = cfg.SOLVER
    if isinstance(model, DistributedDataParallel):
        model = model.module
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
        return torch.optim.AdamW(groups, solver.BASE_LR, fused=True)
    return torch.optim.SGD(
        groups, solver.BASE_LR, solver.MOMENTUM, nesterov=solver.NESTEROV, foreach=True
    )


def build_clipping_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Return the result of `build_optimizer`, made to clip the gradients before each step."""

    def clip(*_: Any) -> None:
        clip_gradients(cfg, model)

    optimizer = build_optimizer(cfg, model)
    if cfg.SOLVER.CLIP_GRADIENTS.ENABLED:
        optimizer.register_step_pre_hook(clip)
    return optimizer


@cache
def extend_default_trainer() -> None:
    """Make Detectron2's `DefaultTrainer` follow the SOLVER keys of probdet's own detectors.

    It knows neither AdamW nor `full_model` clipping, and has no registry of optimisers. Other
    models, and subclasses that build their own optimiser, are not affected.
    """
    stock = DefaultTrainer.build_optimizer

    def for_any_model(_: type, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        is_ours = any(isinstance(module, GaussianDetector) for module in model.modules())
        return build_clipping_optimizer(cfg, model) if is_ours else stock(cfg, model)

    DefaultTrainer.build_optimizer = classmethod(for_any_model)


def build_schedule(cfg: CfgNode, optimizer: torch.optim.Optimizer) -> LRMultiplier:
    """Return the learning-rate schedule of Detectron2's main branch, on version 0.6 too."""
    solver, decay = cfg.SOLVER, _decay(cfg.SOLVER)
    warm_share = min(solver.WARMUP_ITERS / solver.MAX_ITER, 1.0)
    first = solver.WARMUP_FACTOR * decay(0.0)
    if solver.WARMUP_METHOD == "constant":
        warmup = schedules.ConstantParamScheduler(first)
    else:
        last = decay(0.0 if solver.RESCALE_INTERVAL else warm_share)
        warmup = schedules.LinearParamScheduler(first, last)
    multiplier = schedules.CompositeParamScheduler(
        [warmup, decay],
        lengths=[warm_share, 1 - warm_share],
        interval_scaling=["rescaled", "rescaled" if solver.RESCALE_INTERVAL else "fixed"],
    )
    return LRMultiplier(optimizer, multiplier, solver.MAX_ITER)


class _EvenSteps(schedules.ParamScheduler):
    """Decays at even intervals. fvcore's own fails at the end of the run, where `where` is 1."""

    def __init__(self, decays: int, gamma: float) -> None:
        self.decays, self.gamma = decays, gamma

    def __call__(self, where: float) -> float:
        interval = int((where + self.WHERE_EPSILON) * (self.decays + 1))
        return self.gamma ** min(interval, self.decays)


def _decay(solver: CfgNode) -> schedules.ParamScheduler:
    """Return the multiplier of the learning rate over the whole run, before any warm-up."""
    if solver.LR_SCHEDULER_NAME == "WarmupCosineLR":
        end = solver.BASE_LR_END / solver.BASE_LR if solver.BASE_LR_END else 0
        return schedules.CosineParamScheduler(1, end)
    if solver.LR_SCHEDULER_NAME == "WarmupStepWithFixedGammaLR":
        return _EvenSteps(solver.NUM_DECAYS, solver.GAMMA)
    steps = sorted({step for step in solver.STEPS if step < solver.MAX_ITER})
    values = [solver.GAMMA**decays for decays in range(len(steps) + 1)]
    return schedules.MultiStepParamScheduler(values, milestones=[*steps, solver.MAX_ITER])


def clip_gradients(cfg: CfgNode, model: nn.Module) -> Tensor:
    """Clip as SOLVER.CLIP_GRADIENTS says, and return the whole gradient's norm before that."""
    clip = cfg.SOLVER.CLIP_GRADIENTS
    weights = [weight for weight in model.parameters() if weight.grad is not None]
    if clip.ENABLED and clip.CLIP_TYPE == "full_model":
        return nn.utils.clip_grad_norm_(weights, clip.CLIP_VALUE, clip.NORM_TYPE, foreach=True)
    norm = nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None], foreach=True)
    if clip.ENABLED and clip.CLIP_TYPE == "value":
        nn.utils.clip_grad_value_(weights, clip.CLIP_VALUE)
    if clip.ENABLED and clip.CLIP_TYPE == "norm":
        for weight in weights:
            nn.utils.clip_grad_norm_(weight, clip.CLIP_VALUE, clip.NORM_TYPE)
    return norm


def restore(
    cfg: CfgNode,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    schedule: LRMultiplier,
    state: dict[str, Any],
) -> None:
    """Bring the optimiser, the schedule and the loss normaliser to a checkpoint's `trainer`."""
    # The rates come from the config, so that a resumed run may change its schedule.
    settings = optimizer.state_dict()["param_groups"]
    optimizer.load_state_dict({**state["optimizer"], "param_groups": settings})
    # Fused optimisers take the moments to be laid out as their parameter is now.
    for parameter, moments in optimizer.state.items():
        for name, moment in moments.items():
            if isinstance(moment, Tensor) and moment.shape == parameter.shape:
                moments[name] = torch.empty_like(parameter).copy_(moment)
    if (done := state["iteration"] + 1) < cfg.SOLVER.MAX_ITER:
        schedule.last_epoch = done
        for group, rate in zip(optimizer.param_groups, schedule.get_lr(), strict=True):
            group["lr"] = rate
    normalizers = state["loss_normalizer"]
    if (normalizer := normalizers[comm.get_rank() % len(normalizers)]) is not None:
        model.loss_normalizer = normalizer
