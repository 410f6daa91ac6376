"""Each loss, through the real head, on noise that is known."""

import numpy as np
import pytest
import torch

from probdet.distributions import LOSSES
from probdet.distributions.gaussian import covariance_of
from probdet.modeling.candidates import CodedBoxes
from probdet.modeling.detector import annealed_share
from probdet.modeling.gaussian_head import GaussianHead
from probdet.modeling.logit_variance import marginal_logits


def fitted_covariance(loss, full, sigma, rho):
    torch.manual_seed(0)
    correlation = torch.eye(4)
    correlation[0, 2] = correlation[2, 0] = rho
    targets = torch.randn(3000, 4) @ torch.linalg.cholesky(correlation).T * sigma
    head = GaussianHead(1, 0, 1, (1.0,) * 4, 0.03, full, hidden=2, dropout=0)
    box = CodedBoxes(
        torch.ones(1, 1), torch.zeros(1, dtype=torch.int64), torch.zeros(1, 4), torch.zeros(1, 4)
    )
    optimizer = torch.optim.Adam(head.parameters(), 0.1, betas=(0.8, 0.9), eps=1e-20)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    for _ in range(200):
        optimizer.zero_grad()
        LOSSES[loss](box.code, head(box), targets).mean().backward()
        optimizer.step()
        schedule.step()
    return covariance_of(head(box))[0].detach().numpy()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("scale", [0.05, 0.0005])  # the second is 0.7 px of a 1333 px image
def test_a_diagonal_head_recovers_sigma_down_to_below_a_pixel(loss, scale):
    sigma = scale * torch.tensor([1, 2, 3, 1.5])
    covariance = fitted_covariance(loss, False, sigma, 0)
    assert np.count_nonzero(covariance) == 4
    np.testing.assert_allclose(np.sqrt(covariance.diagonal()), sigma, rtol=0.05)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_full_head_recovers_a_correlation(loss):
    covariance = fitted_covariance(loss, True, 0.1, 0.8)
    sigma = np.sqrt(covariance.diagonal())
    np.testing.assert_allclose(sigma, 0.1, rtol=0.05)
    assert covariance[0, 2] / (sigma[0] * sigma[2]) == pytest.approx(0.8, abs=0.03)
    assert covariance[1, 3] / (sigma[1] * sigma[3]) == pytest.approx(0, abs=0.06)


def test_annealing():
    assert [annealed_share(t, 100) for t in (0, 50, 100, 500)] == pytest.approx([0, 9 / 99, 1, 1])
    assert annealed_share(0, 0) == 1


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_logit_noise_averages_probabilities(activation):
    torch.manual_seed(0)
    logits, sigma = torch.tensor([[3.0, 0, -2]]), torch.tensor([[1.5, 0.1, 0.1]])
    activate = torch.sigmoid if activation == "sigmoid" else lambda x: x.softmax(-1)
    expected = activate(logits + sigma * torch.randn(200_000, 3)).mean(0)
    found = activate(marginal_logits(logits, (sigma / 6).logit() + 3, activation, fresh=False))[0]
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)
    assert found[0] < activate(logits)[0, 0] - 0.03
