"""How the small networks on top of frozen features are fitted."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Descent:
    """AdamW, with a rate that falls to 0 along a cosine over `steps`."""

    def __init__(
        self,
        weights: Iterable[Tensor],
        steps: int,
        rate: float,
        decay: float,
        max_norm: float | None = None,
    ) -> None:
        self._weights, self._max_norm = list(weights), max_norm
        self._optimizer = torch.optim.AdamW(self._weights, rate, weight_decay=decay, fused=True)
        self._schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self._optimizer, steps)

    def step(self, loss: Tensor) -> None:
        self._optimizer.zero_grad()
        loss.backward()
        if self._max_norm is not None:
            nn.utils.clip_grad_norm_(self._weights, self._max_norm, error_if_nonfinite=True)
        self._optimizer.step()
        self._schedule.step()

    @property
    def rate(self) -> float:
        return float(self._schedule.get_last_lr()[0])
