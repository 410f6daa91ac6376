"""The exact energy loss against a 1,000-sample estimate, forward and backward."""

import torch
from timing import median_seconds

from probdet.devices import choose_device
from probdet.distributions import LOSSES
from probdet.distributions.losses import Loss

SAMPLES = 1000


def sampled_loss(mean: torch.Tensor, factor: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """The estimator of Harakeh and Waslander (2021), with the Euclidean norm."""
    normal = torch.distributions.MultivariateNormal(mean, scale_tril=factor, validate_args=False)
    x = normal.rsample((SAMPLES + 1,))
    return (x[:-1] - target).norm(dim=-1).mean(0) - (x[:-1] - x[1:]).norm(dim=-1).mean(0) / 2


def compare(boxes: int) -> None:
    mean, target = torch.randn(boxes, 4, requires_grad=True), torch.randn(boxes, 4)
    factor = (0.3 * torch.randn(boxes, 4, 4).tril(-1) + torch.eye(4)).requires_grad_()

    def step(loss: Loss) -> None:
        loss(mean, factor, target).sum().backward()

    jobs = {"exact": lambda: step(LOSSES["energy"]), "sampled": lambda: step(sampled_loss)}
    exact, sampled = median_seconds(jobs, repeats=20).values()
    times = f"exact {1000 * exact:.1f} ms, sampled {1000 * sampled:.1f} ms"
    print(f"{boxes} boxes: {times}, {sampled / exact:.1f}x")


def main() -> None:
    torch.set_num_threads(1)
    torch.set_default_device(choose_device())
    torch.manual_seed(0)
    for boxes in (1000, 10_000):
        compare(boxes)


if __name__ == "__main__":
    main()
