"""One optimisation step, and the state that it takes to go on from there."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from probdet.devices import PRECISIONS, usable_precision
from probdet.engine.solver import build_optimizer, build_schedule, clip_gradients, restore
from probdet.errors import InputError, first_few
from probdet.modeling import GaussianDetector
from probdet.modeling.detector import Inputs

# Raised when the scaler skips the first steps to find its range, which is as it should be.
warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")


class Trainer:
    """Takes optimisation steps on a model, in step with the other processes.

    Args:
        cfg: gives the SOLVER keys and the seed.
        model: the detector, which is put into training mode.
    """

    def __init__(self, cfg: CfgNode, model: GaussianDetector) -> None:
        self.cfg, self.model, self.iteration = cfg, model.train(), 0
        model.to(memory_format=_memory_format(model))  # type: ignore[call-overload]
        self.optimizer = build_optimizer(cfg, model)
        self.schedule = build_schedule(cfg, self.optimizer)
        on_gpu = model.device.type == "cuda"
        half = "fp16" if on_gpu else "bf16"
        precision = usable_precision(half if cfg.SOLVER.AMP.ENABLED else "fp32", model.device)
        self.autocast_dtype = PRECISIONS[precision]
        self.scaler = torch.GradScaler(enabled=cfg.SOLVER.AMP.ENABLED and on_gpu)
        self.network: nn.Module = model
        if comm.get_world_size() > 1:
            devices = [model.device] if on_gpu else None
            # A config may leave a pyramid level unused.
            self.network = DistributedDataParallel(
                model, devices, broadcast_buffers=False, find_unused_parameters=True
            )

    def step(self, batch: Inputs) -> None:
        """Update the weights, or raise and leave them as they were if the loss is not finite."""
        # Seeding each step leaves no random state to save.
        seed = np.random.SeedSequence([self.cfg.SEED, self.iteration, comm.get_rank()])
        torch.manual_seed(seed.generate_state(1)[0])
        # TorchScript rewrites Detectron2's focal loss after a few calls, changing its rounding.
        with torch.jit.optimized_execution(False):
            losses = self._losses(batch)
        self._record(losses, batch)
        self.optimizer.zero_grad()
        self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        self.scaler.unscale_(self.optimizer)
        # The scaler expects overflows, and skips those steps itself.
        if not clip_gradients(self.cfg, self.model).isfinite() and not self.scaler.is_enabled():
            raise self._diverged("the gradient", [item["file_name"] for item in batch])
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()
        self.iteration += 1

    def _losses(self, batch: Inputs) -> dict[str, Tensor]:
        try:
            with torch.autocast(
                self.model.device.type, self.autocast_dtype, self.autocast_dtype is not None
            ):
                return self.network(batch)
        except FloatingPointError:  # Detectron2 checks the proposals before there is any loss
            files = [item["file_name"] for item in batch]
            raise self._diverged("the input of loss_rpn_cls or loss_rpn_loc", files) from None

    def _record(self, losses: dict[str, Tensor], batch: Inputs) -> None:
        """Log the losses' means over the processes, or raise if one is not finite."""
        local_losses = {name: loss.item() for name, loss in losses.items()}
        shares = comm.all_gather((local_losses, [item["file_name"] for item in batch]))
        for values, files in shares:
            if not_finite := [name for name, value in values.items() if not math.isfinite(value)]:
                raise self._diverged(", ".join(not_finite), files)
        means = {
            name: float(np.mean([values[name] for values, _ in shares])) for name in local_losses
        }
        storage = get_event_storage()
        storage.put_scalars(total_loss=sum(means.values()), **means)
        storage.put_scalar("lr", self.optimizer.param_groups[0]["lr"], smoothing_hint=False)

    def _diverged(self, what: str, files: list[str]) -> InputError:
        return InputError(
            f"At iteration {self.iteration}, {what} became NaN or infinite on the images "
            f"{first_few(files, 64)}. Earlier checkpoints are intact. Check those images' boxes, "
            "or lower SOLVER.BASE_LR."
        )

    def state_dict(self) -> dict[str, Any]:
        """Return what resuming needs besides the weights. Every process must call it."""
        return {
            "iteration": self.iteration - 1,  # the last one done, as Detectron2 counts
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "loss_normalizer": comm.all_gather(getattr(self.model, "loss_normalizer", None)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from the result of `state_dict`, under the present config's schedule."""
        self.iteration = state["iteration"] + 1
        restore(self.cfg, self.model, self.optimizer, self.schedule, state)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


def _memory_format(model: GaussianDetector) -> torch.memory_format:
    """Return channels last, which is faster, unless oneDNN may hang in the backward pass.

    With AVX2 it hangs on a strided 1x1 convolution whose input channels do not fill a block of 8.
    """
    may_hang = model.device.type == "cpu" and any(
        layer.kernel_size == (1, 1) and max(layer.stride) > 1 and layer.weight.shape[1] % 8
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    )
    return torch.contiguous_format if may_hang else torch.channels_last
