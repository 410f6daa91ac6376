import numpy as np
import pytest
import torch
from scipy import integrate, stats

from probdet import energy_score
from probdet.distributions import LOSSES, REGION_LEVELS, moments
from probdet.distributions import gaussian as g
from probdet.distributions.moments import CORNERS_FROM_CENTRE


def mean_norm(offset, variances):
    """E|Z| for independent coordinates, by adaptive quadrature."""

    def integrand(log_t):
        t = np.exp(log_t)
        log_phi = -0.5 * np.log1p(2 * t * variances) - t * offset**2 / (1 + 2 * t * variances)
        return -np.expm1(log_phi.sum()) / np.sqrt(t)

    area = integrate.quad(integrand, -90, 90, points=range(-40, 41, 5), limit=500, epsrel=1e-10)
    return area[0] / (2 * np.sqrt(np.pi))


def random_covariances(rng, n):
    factor = rng.normal(size=(n, 4, 4))
    return factor @ factor.mT + 0.1 * np.eye(4)


CORRELATED = np.array([[4, 0, 3, 0], [0, 9, 0, -4], [3, 0, 4, 0], [0, -4, 0, 9]])


@pytest.mark.parametrize(
    ("residual", "covariance", "expected"),
    [
        ([0, 0, 0, 0], np.eye(4), stats.chi(4).mean() * (1 - 0.5**0.5)),
        ([1, -2, 3, 0.5], np.diag([1, 4, 9, 16]), 2.664635),
        ([1, -2, 3, 0.5], CORRELATED, 2.614498),
        ([3, 4, 0, 0], np.zeros((4, 4)), 5),
        ([0, 0, 0, 0], np.zeros((4, 4)), 0),
    ],
)
@pytest.mark.parametrize("array", [np.array, lambda x: torch.tensor(np.float32(x))])
def test_energy_score_known_values(residual, covariance, expected, array):
    score = energy_score(array([residual]), array([covariance]), array([[0, 0, 0, 0]]))
    assert score.shape == (1,)
    assert float(score[0]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("rank", [1, 2, 3, 4])
def test_energy_score_is_exact_over_many_decades(rank):
    rng = np.random.default_rng(rank)
    for _ in range(100):
        variances = 10 ** rng.uniform(-4, 4, 4) * (np.arange(4) < rank)
        offset = rng.normal(size=4) * 10 ** rng.uniform(-3, 3)
        rotation = stats.ortho_group.rvs(4, random_state=rng)
        expected = mean_norm(offset, variances) - mean_norm(0 * offset, 2 * variances) / 2
        covariance = rotation @ np.diag(variances) @ rotation.T
        assert energy_score(rotation @ offset, covariance, np.zeros(4)) == pytest.approx(
            expected, rel=1e-5
        )


def test_energy_score_agrees_with_sampling():
    rng = np.random.default_rng(0)
    x, other = rng.multivariate_normal([1, -2, 3, 0.5], CORRELATED, (2, 400_000))
    sampled = np.linalg.norm(x, axis=1).mean() - np.linalg.norm(x - other, axis=1).mean() / 2
    assert energy_score([1, -2, 3, 0.5], CORRELATED, [0] * 4) == pytest.approx(sampled, rel=5e-3)


def test_energy_gradient_holds_at_equal_eigenvalues_and_zero_error():
    mean = torch.tensor([[0.0, 0, 0, 0], [1, -2, 3, 0.5]], dtype=torch.float64, requires_grad=True)
    factor = torch.eye(4, dtype=torch.float64).repeat(2, 1, 1).requires_grad_()
    loss = lambda m, f: LOSSES["energy"](m, f, torch.zeros(2, 4))  # noqa: E731
    assert torch.autograd.gradcheck(loss, (mean, factor), atol=1e-5)


def test_energy_score_shapes():
    assert energy_score(np.zeros((0, 4)), np.zeros((0, 4, 4)), np.zeros((0, 4))).shape == (0,)
    assert energy_score(np.ones((3, 1, 4)), np.eye(4), np.zeros((5, 4))).shape == (3, 5)
    assert energy_score(torch.ones(2, 4), np.eye(4), [0, 0, 0, 0]).dtype == torch.float32
    assert np.isnan(energy_score(np.full(4, np.nan), np.eye(4), np.zeros(4)))
    with pytest.raises(ValueError, match="covariances"):
        energy_score(np.zeros((2, 4)), np.ones((2, 4)), np.zeros((2, 4)))


def test_density_matches_scipy():
    rng = np.random.default_rng(0)
    covariance, residual = random_covariances(rng, 20), rng.normal(size=(20, 4))
    factor = g.cholesky(covariance)
    normals = [stats.multivariate_normal(cov=c) for c in covariance]
    nll = [-normal.logpdf(r) for normal, r in zip(normals, residual, strict=True)]
    np.testing.assert_allclose(g.negative_log_likelihood(residual, factor), nll)
    np.testing.assert_allclose(g.entropy(factor), [normal.entropy() for normal in normals])
    np.testing.assert_allclose(g.GAUSSIAN_RADII, stats.chi(4).ppf(REGION_LEVELS))


def test_singular_covariances_have_no_entropy():
    entropy = g.entropy(g.cholesky(np.array([np.zeros((4, 4)), np.ones((4, 4)), np.eye(4)])))
    assert np.isnan(entropy).tolist() == [True, True, False]


def test_corner_moments_match_sampling():
    rng = np.random.default_rng(0)
    deltas, covariance = np.array([0.2, -0.1, 0.3, -0.4]), random_covariances(rng, 1)[0] / 40
    d = rng.multivariate_normal(deltas, covariance, 1_000_000)
    centre_form = np.hstack([[30, 60] + [40, 80] * d[:, :2], [40, 80] * np.exp(d[:, 2:])])
    corners = centre_form @ CORNERS_FROM_CENTRE.T
    mean, spread = moments.deltas_to_corners(deltas, covariance, np.array([10.0, 20, 50, 100]))
    np.testing.assert_allclose(mean, corners.mean(0), atol=0.1)
    np.testing.assert_allclose(spread, np.cov(corners.T), atol=0.01 * spread.max())
