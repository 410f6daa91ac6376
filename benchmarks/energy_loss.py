"""The exact energy loss against a 1,000-sample estimate: forward and backward, 1,000 boxes."""

import torch
from timing import median_seconds

from probdet.gaussian import LOSSES
from probdet.gaussian.losses import Loss

BOXES = SAMPLES = 1000


def sampled_loss(mean: torch.Tensor, factor: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """The estimator of Harakeh and Waslander (2021), with the Euclidean norm."""
    normal = torch.distributions.MultivariateNormal(mean, scale_tril=factor, validate_args=False)
    x = normal.rsample((SAMPLES + 1,))
    return (x[:-1] - target).norm(dim=-1).mean(0) - (x[:-1] - x[1:]).norm(dim=-1).mean(0) / 2


def main() -> None:
    torch.set_num_threads(1)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    mean, target = torch.randn(BOXES, 4, requires_grad=True), torch.randn(BOXES, 4)
    factor = (0.3 * torch.randn(BOXES, 4, 4).tril(-1) + torch.eye(4)).requires_grad_()

    def steps(loss: Loss) -> None:
        for _ in range(10):
            loss(mean, factor, target).sum().backward()

    jobs = {"exact": lambda: steps(LOSSES["energy"]), "sampled": lambda: steps(sampled_loss)}
    seconds = median_seconds(jobs, repeats=7)
    for name, value in seconds.items():
        print(f"{name:8} {100 * value:6.2f} ms")
    print(f"ratio    {seconds['sampled'] / seconds['exact']:6.1f}")


if __name__ == "__main__":
    main()
