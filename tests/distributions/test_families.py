"""Every family's answers against its own samples, and the mixture against known values."""

from dataclasses import replace
from itertools import product
from operator import add, mul, sub

import numpy as np
import pytest
from scipy import integrate, stats

from probdet.distributions import EdgeMixture, Gaussian

ROWS, DRAWS = 6, 60_000


def random_gaussian(rng):
    factor = rng.normal(size=(ROWS, 4, 4)) * rng.lognormal(0, 1, (ROWS, 4, 1))
    return Gaussian(rng.uniform(0, 100, (ROWS, 4)), factor @ factor.mT)


def random_mixture(rng, regimes=2):
    shape = (ROWS, regimes, 4, 3)
    return EdgeMixture(
        rng.uniform(0, 100, (ROWS, 4)),
        rng.dirichlet(np.ones(regimes), ROWS),
        rng.dirichlet(np.ones(3), shape[:3]),
        rng.normal(0, 3, shape),
        rng.lognormal(0.5, 0.8, shape),
    )


MAKERS = {
    "gaussian": random_gaussian,
    "one regime": lambda rng: random_mixture(rng, 1),
    "two regimes": random_mixture,
}


@pytest.fixture(scope="module", params=MAKERS)
def drawn(request):
    distribution = MAKERS[request.param](np.random.default_rng(0))
    return distribution, distribution.sample(DRAWS, seed=1)


def test_scores_and_moments_agree_with_samples(drawn):
    distribution, samples = drawn
    true = samples[0] + 2
    distance = np.linalg.norm(samples - true, axis=-1).mean(0)
    spread = np.linalg.norm(samples[1:] - samples[:-1], axis=-1).mean(0)
    assert distribution.energy_score(true) == pytest.approx(distance - spread / 2, rel=0.02)
    entropy = -distribution.log_prob(samples[:6000]).mean(0)
    assert distribution.entropy() == pytest.approx(entropy, abs=0.15)
    errors = samples - distribution.box
    moments = np.einsum("sni,snj->nij", errors, errors) / DRAWS
    scale = np.sqrt(np.einsum("nii,njj->nij", moments, moments))
    assert abs((distribution.second_moments() - moments) / scale).max() < 0.08


def test_distribution_functions_agree_with_samples(drawn):
    distribution, samples = drawn
    assert distribution.edge_cdf(samples[0]) == pytest.approx(
        (samples < samples[0]).mean(0), abs=0.01
    )
    for probability in (1e-4, 0.3, 0.99):
        inverse = distribution.edge_quantile(probability)
        assert distribution.edge_cdf(inverse) == pytest.approx(probability, rel=1e-4)
    x, y = samples[:5, 2, 2], samples[:3, 2, 3]
    share = ((samples[:, 2, 2] < x[:, None]) & (samples[:, 2, 3] < y[:, None, None])).mean(-1)
    assert distribution.corner_cdf(2, 1, x, y) == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("level", [0.2, 0.5, 0.9, 0.99])
def test_intervals_hold_all_four_edges_at_their_level(drawn, level):
    distribution, samples = drawn
    low, high = distribution.interval(level)
    coverage = ((low <= samples) & (samples <= high)).all(-1).mean(0)
    # Until calibration sets their levels, regimes only make the edges hold together more often.
    several_regimes = getattr(distribution, "regime_weight", low[:, :1]).shape[1] > 1
    assert coverage == pytest.approx(level, abs=0.04 if several_regimes else 0.01)


def test_intervals_of_edges_that_move_as_one_are_nested_and_have_their_levels():
    sigma = np.random.default_rng(0).normal(size=(30, 4, 1))
    gaussian = Gaussian(np.zeros((30, 4)), sigma @ sigma.mT)
    levels = np.array([1e-6, 1e-3, 0.01, 0.1, 0.9, 1 - 1e-9])
    z = np.array([gaussian.interval(level)[1] for level in levels]) / abs(sigma[..., 0])
    assert (np.diff(z, axis=0, prepend=0) > 0).all()
    assert abs(2 * stats.norm.cdf(z) - 1 - levels[:, None, None]).max() < 0.015


@pytest.mark.parametrize("level", [0.3, 0.5, 0.7, 0.9, 0.99])
def test_a_box_on_a_calibrated_regions_border_has_that_level(level):
    mixture = random_mixture(np.random.default_rng(0))
    levels = np.tile([0.6, 0.93, 0.99], (ROWS, 1))
    mixture = replace(mixture, edge_levels=levels)
    assert mixture.region_level(mixture.interval(level)[1]) == pytest.approx(level, abs=1e-5)
    gaussian = Gaussian(np.zeros((1, 4)), 4 * np.eye(4)[None], radii=(2.0, 7.0, 11.0))
    border = gaussian.region_bounds(level)[1] * [1, 0, 0, 0]
    assert gaussian.region_level(border) == pytest.approx(level)
    assert gaussian.radius(0.9) == pytest.approx(7)
    assert Gaussian(gaussian.box, gaussian.covariance).radius(level) == pytest.approx(
        stats.chi(4).ppf(level)
    )


def same_on_every_edge(weight, shift, sigma):
    arrays = (
        np.broadcast_to(np.array(x, float), (1, 1, 4, len(x))) for x in (weight, shift, sigma)
    )
    return EdgeMixture(np.zeros((1, 4)), np.ones((1, 1)), *arrays)


@pytest.mark.parametrize(
    ("true", "energy", "nll"),
    [
        ([0, 0, 0, 0], 1.3168, 4.7589),
        ([1, -2, 3, 0.5], 2.6304, 9.4402),
        ([0, 0, 60, 0], 54.587, 13.6046),
    ],
)
def test_known_scores_of_a_mixture(true, energy, nll):
    mixture = same_on_every_edge([0.7, 0.25, 0.05], [0, 1, 10], [1, 4, 20])
    assert mixture.energy_score(np.array([true])) == pytest.approx(energy, rel=1e-4)
    assert -mixture.log_prob(np.array([true])) == pytest.approx(nll, rel=1e-4)


@pytest.mark.parametrize("wide_share", [1e-4, 1e-2, 0.5, 0.99])
@pytest.mark.parametrize("error", [0, 3, 2000])
def test_the_nodes_suffice_for_scales_that_differ_a_thousandfold(wide_share, error):
    weight, shift, sigma = np.array([[1 - wide_share, wide_share], [0, 500], [1, 1000]])

    def mean_norm(weight, shift, variance):
        def integrand(log_t):
            t = np.exp(log_t)
            log_terms = -np.log1p(2 * t * variance) / 2 - t * shift**2 / (1 + 2 * t * variance)
            return (1 - (1 + (weight * np.expm1(log_terms)).sum()) ** 4) / np.sqrt(t)

        area = integrate.quad(integrand, -45, 45, points=range(-30, 31, 3), limit=200, epsabs=1e-6)
        return area[0] / (2 * np.sqrt(np.pi))

    pairs = (
        np.outer(weight, weight),
        np.subtract.outer(shift, shift),
        np.add.outer(sigma**2, sigma**2),
    )
    expected = mean_norm(weight, shift - error, sigma**2) - mean_norm(*pairs) / 2
    score = same_on_every_edge(weight, shift, sigma).energy_score(np.full((1, 4), error))
    assert score == pytest.approx(expected, rel=2e-3)


def spiky_mixture(rows):
    """Components from 0.1 to 300 px wide, as those on an image's border and on a large box are."""
    rng, shape = np.random.default_rng(0), (rows, 2, 4, 4)
    scales = 10 ** rng.uniform(-1, 2.5, (2, *shape))
    weights = rng.dirichlet([1, 1], rows), rng.dirichlet([0.3] * 4, shape[:3])
    return EdgeMixture(np.zeros((rows, 4)), *weights, rng.normal(size=shape) * scales[0], scales[1])


@pytest.mark.parametrize("probability", [1e-9, 0.004, 0.03, 0.5, 0.99, 1 - 1e-6])
def test_quantiles_are_found_beside_narrow_components(probability):
    mixture = spiky_mixture(3000)
    z = (mixture.edge_quantile(probability)[:, None, :, None] - mixture.shift) / mixture.sigma
    tails = stats.norm.cdf(z if probability < 0.5 else -z)
    tail = np.einsum("nm,nmek,nmek->ne", mixture.regime_weight, mixture.weight, tails)
    np.testing.assert_allclose(tail, min(probability, 1 - probability), rtol=1e-5)


def test_both_ends_of_a_spiky_mixtures_intervals_have_their_level():
    mixture = spiky_mixture(3000)
    low, high = mixture.interval(0.9)
    for ends, edge in product((low, high), np.eye(4, dtype=bool)):
        on_border = np.where(edge, ends, (low + high) / 2)
        np.testing.assert_allclose(mixture.region_level(on_border), 0.9, atol=1e-5)


def test_the_energy_scores_of_spiky_mixtures_agree_with_a_fine_grid():
    mixture, t = spiky_mixture(40), np.exp(np.arange(-45, 35, 0.25))[:, None, None, None]
    true = mixture.sample(1, seed=0)[0]

    def mean_norm(weight, shift, variance):
        terms = np.expm1(-np.log1p(2 * t * variance) / 2 - t * shift**2 / (1 + 2 * t * variance))
        by_edge = np.log1p((weight * terms).sum(-1).clip(min=1e-15 - 1))
        return t.ravel() ** -0.5 @ -np.expm1(by_edge.sum(-1)) * 0.25 / (2 * np.sqrt(np.pi))

    share, expected = mixture.regime_weight, 0
    weight, shift, variance = mixture.weight, mixture.shift, mixture.sigma**2
    for m in range(2):
        distance = mean_norm(weight[:, m], shift[:, m] - true[..., None], variance[:, m])
        expected += share[:, m] * distance
        for other in range(2):
            pairs = (
                combine(values[:, m, :, :, None], values[:, other, :, None]).reshape(40, 4, 16)
                for combine, values in ((mul, weight), (sub, shift), (add, variance))
            )
            expected -= share[:, m] * share[:, other] * mean_norm(*pairs) / 2
    np.testing.assert_allclose(mixture.energy_score(true), expected, rtol=1e-4)


@pytest.mark.parametrize("family", MAKERS)
def test_no_rows_give_empty_answers(family):
    empty = MAKERS[family](np.random.default_rng(0))[:0]
    for method in (empty.energy_score, empty.log_prob, empty.region_level):
        assert method(empty.box).shape == (0,)
    assert empty.entropy().shape == (0,)
    assert empty.interval(0.9)[0].shape == empty.edge_cdf(empty.box).shape == (0, 4)
    assert len(empty.outline()[1]) == empty.sample(3).shape[1] == 0
