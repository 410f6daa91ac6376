"""An embedding learned by softmax plus the triplet-center loss (He et al. 2018).

Shapes: N examples, K classes, D dimensions.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

_CENTER_RATE = 0.1
_MAX_CENTER_GRADIENT = 1.0


def center_distances(features: Tensor, labels: Tensor, centers: Tensor) -> tuple[Tensor, Tensor]:
    """(N,) each: half the squared distance to the own centre, and to the nearest other one."""
    dtype = torch.promote_types(features.dtype, torch.float32)
    features, centers = features.to(dtype), centers.to(dtype)
    with torch.no_grad():  # choosing needs no gradient, and so no (N, K, D) tensor
        distances = torch.cdist(features, centers, compute_mode="donot_use_mm_for_euclid_dist")
        nearest = distances.scatter(1, labels[:, None], torch.inf).argmin(1)
    own, other = ((features - centers[rows]).square().sum(1) / 2 for rows in (labels, nearest))
    return own, other if len(centers) > 1 else torch.full_like(other, torch.inf)


def triplet_center_loss(features: Tensor, labels: Tensor, centers: Tensor, margin: float) -> Tensor:
    """max(0, D(f, own centre) + margin - D(f, nearest other centre)), D half the squared distance.

    Features (N, D), labels (N,) and centers (K, D) give (N,), unreduced. With one class it is 0.
    """
    own, other = center_distances(features, labels, centers)
    return (own + margin - other).clamp(min=0)


def center_loss(features: Tensor, labels: Tensor, centers: Tensor, margin: float) -> Tensor:
    """D(f, own centre), the baseline of Wen et al. (2016). It has no use for the margin."""
    return center_distances(features, labels, centers)[0]


CenterLoss = Callable[[Tensor, Tensor, Tensor, float], Tensor]


class EmbeddingHead(nn.Module):
    """A linear embedding. The centres are not parameters: `loss` moves them at their own rate."""

    centers: Tensor

    def __init__(self, channels: int, dimensions: int, classes: int) -> None:
        super().__init__()
        self.project = nn.Linear(channels, dimensions)
        self.classify = nn.Linear(dimensions, classes)
        self.register_buffer("centers", 0.01 * torch.randn(classes, dimensions))

    def forward(self, features: Tensor) -> Tensor:
        return self.project(features)

    def loss(
        self,
        features: Tensor,
        labels: Tensor,
        weight: float,
        margin: float,
        metric: CenterLoss = triplet_center_loss,
    ) -> Tensor:
        embedded, centers = self(features), self.centers.clone().requires_grad_()
        pull = metric(embedded, labels, centers, margin).sum()
        self._move_centers(torch.autograd.grad(pull, centers, retain_graph=True)[0], labels)
        total = cross_entropy(self.classify(embedded), labels, reduction="sum") + weight * pull
        return total / max(len(labels), 1)

    def _move_centers(self, gradient: Tensor, labels: Tensor) -> None:
        gradient = gradient / (1 + labels.bincount(minlength=len(gradient)))[:, None]
        if dist.is_initialized():
            dist.all_reduce(gradient)
            gradient /= dist.get_world_size()
        self.centers -= _CENTER_RATE * gradient.clamp(-_MAX_CENTER_GRADIENT, _MAX_CENTER_GRADIENT)
