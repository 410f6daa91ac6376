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
    """Return half the squared distances, (N,) each, to the label's centre and the nearest other."""
    dtype = torch.promote_types(features.dtype, torch.float32)
    features, centers = features.to(dtype), centers.to(dtype)
    with torch.no_grad():  # choosing needs no gradient, and so no (N, K, D) tensor
        distances = torch.cdist(features, centers, compute_mode="donot_use_mm_for_euclid_dist")
        nearest = distances.scatter(1, labels[:, None], torch.inf).argmin(1)
    positive = (features - centers[labels]).square().sum(1) / 2
    negative = (features - centers[nearest]).square().sum(1) / 2
    if len(centers) == 1:
        negative = torch.full_like(negative, torch.inf)
    return positive, negative


def triplet_center_loss(features: Tensor, labels: Tensor, centers: Tensor, margin: float) -> Tensor:
    """Compute max(0, d(f, its class's centre) + margin - d(f, the nearest other centre)).

    d is half the squared Euclidean distance. Lower is better. With one class the loss is 0.

    Args:
        features: (N, D) embeddings.
        labels: (N,) class indices.
        centers: (K, D) one centre for each class.
        margin: how much nearer its class's centre must be, in the units of d.

    Returns:
        (N,) losses, unreduced and in at least float32.

    Example:
        >>> features, centers = torch.tensor([[1.0, 0]]), torch.tensor([[0.0, 0], [4, 0]])
        >>> triplet_center_loss(features, torch.tensor([0]), centers, margin=5)
        tensor([1.])
    """
    positive, negative = center_distances(features, labels, centers)
    return (positive + margin - negative).clamp(min=0)


def center_loss(features: Tensor, labels: Tensor, centers: Tensor, margin: float) -> Tensor:
    """Compute half the squared distance to the class's centre (Wen et al. 2016).

    The arguments and the result are those of `triplet_center_loss`. The margin is not used.
    """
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
        """Return the (N, D) embeddings of (N, C) features."""
        return self.project(features)

    def loss(
        self,
        features: Tensor,
        labels: Tensor,
        weight: float,
        margin: float,
        metric: CenterLoss = triplet_center_loss,
    ) -> Tensor:
        """Compute the training loss, and move the centres by one step.

        Args:
            features: (N, C) the inputs of the embedding.
            labels: (N,) class indices.
            weight: the weight of `metric` against the softmax loss.
            margin: the margin that `metric` is given.
            metric: `triplet_center_loss` or `center_loss`.

        Returns:
            The mean loss, a scalar.
        """
        embedded, centers = self(features), self.centers.clone().requires_grad_()
        metric_loss = metric(embedded, labels, centers, margin).sum()
        self._move_centers(torch.autograd.grad(metric_loss, centers, retain_graph=True)[0], labels)
        total = (
            cross_entropy(self.classify(embedded), labels, reduction="sum") + weight * metric_loss
        )
        return total / max(len(labels), 1)

    def _move_centers(self, gradient: Tensor, labels: Tensor) -> None:
        gradient = gradient / (1 + labels.bincount(minlength=len(gradient)))[:, None]
        if dist.is_initialized():
            dist.all_reduce(gradient)
            gradient /= dist.get_world_size()
        self.centers -= _CENTER_RATE * gradient.clamp(-_MAX_CENTER_GRADIENT, _MAX_CENTER_GRADIENT)
