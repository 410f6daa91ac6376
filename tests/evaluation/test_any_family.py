"""The evaluator gives the right figures for every family of box distributions."""

import numpy as np
import pytest
from reference import assert_close, perfect_crowd
from scipy.stats import chi2
from workload import make_workload

import probdet
from probdet.distributions import EdgeMixture


def as_one_component_mixture(predictions):
    ones = np.ones((len(predictions), 1, 4, 1))
    sigma = predictions.sigma[:, None, :, None]
    mixture = EdgeMixture(predictions.mean, ones[:, :, 0, 0], ones, 0 * ones, sigma)
    return predictions.with_distribution(mixture)


@pytest.fixture(scope="module")
def independent_edges():
    gt, predictions = make_workload(8, classes=3, detections=12)
    return gt, predictions.replace(covariance=predictions.covariance * np.eye(4))


def test_a_mixture_of_one_component_scores_as_its_gaussian(independent_edges):
    gt, predictions = independent_edges
    familiar = probdet.evaluate(gt, predictions.replace(covariance=predictions.covariance / 2))
    gaussian, mixture = (
        probdet.evaluate(gt, each, metrics=["pdq", "pmb_nll"], in_distribution=familiar)
        for each in (predictions, as_one_component_mixture(predictions))
    )
    assert gaussian.further["pdq_boxes"]["pdq"] > 0.01
    for section in ("further", "partitions", "calibration"):
        assert_close(mixture[section], gaussian[section], 1e-4)
    for name in ("reg_energy", "reg_nll", "reg_entropy", "sigma", "gate_95"):
        assert mixture.matched[name] == pytest.approx(gaussian.matched[name], rel=1e-4)
    assert (gaussian.family, mixture.family) == ("gaussian", "edge_mixture")
    assert mixture.region_radii is None
    assert "edge mixture" in str(mixture)


def test_the_jitter_of_harakeh2021_is_for_gaussians_only(independent_edges):
    gt, predictions = independent_edges
    jittered = predictions.replace(covariance=predictions.covariance + 0.01 * np.eye(4))
    gaussian, mixture = (
        probdet.evaluate(gt, each, protocol="harakeh2021").matched
        for each in (predictions, as_one_component_mixture(jittered))
    )
    assert mixture["reg_nll"] == pytest.approx(gaussian["reg_nll"], rel=1e-7)


def test_widths_and_the_gate_have_known_values():
    gt, predictions = perfect_crowd(4)
    sigma = np.array([0.1, 0.2, 0.3, 1.0])
    distance = np.array([0.5, 2.0, 3.0, 4.0])
    predictions = predictions.replace(
        mean=gt.box + distance[:, None] * [0.1, 0, 0, 0],
        covariance=np.tile(np.diag(sigma**2), (4, 1, 1)),
    )
    plain = probdet.evaluate(gt, predictions, score_threshold=0).matched
    assert plain["half_width_90"] == pytest.approx(0.25 * chi2(4).ppf(0.9) ** 0.5)
    assert (plain["coverage_90"], plain["gate_95"]) == (0.5, 0.75)

    with_radii = predictions.with_metadata(radii=(1.0, 5.0, 6.0))
    calibrated = probdet.evaluate(gt, with_radii, score_threshold=0).matched
    assert [calibrated["half_width_90"], calibrated["mean_half_width_90"]] == pytest.approx(
        [1.25, 2]
    )
    assert (calibrated["coverage_90"], calibrated["gate_95"]) == (1, 0.75)


def test_boxes_drawn_from_a_skewed_mixture_are_found_to_be_calibrated():
    gt, predictions = perfect_crowd(3000)
    weight, shift, sigma = (
        np.tile(values, (len(gt), 1, 4, 1)) for values in ([0.8, 0.2], [0, 0.4], [0.02, 0.2])
    )
    mixture = EdgeMixture(predictions.mean, np.ones((len(gt), 1)), weight, shift, sigma)
    gt, predictions = (
        gt.replace(box=mixture.sample(1, 0)[0]),
        predictions.with_distribution(mixture),
    )
    report = probdet.evaluate(gt, predictions, score_threshold=0)
    coverage = [report.matched[f"coverage_{level}"] for level in (50, 90, 95)]
    assert coverage == pytest.approx([0.5, 0.9, 0.95], abs=0.025)
    assert report.calibration["reg_ce"] < 2e-4

    gaussian = predictions.with_metadata(family="gaussian")
    assert probdet.evaluate(gt, gaussian, score_threshold=0).calibration["reg_ce"] > 0.01
    metrics = probdet.compare(
        gt, {"gaussian": gaussian, "mixture": predictions}, resamples=20, score_threshold=0
    ).metrics
    for name in ("mean_half_width_90", "reg_nll", "coverage_90"):
        assert metrics[name]["mixture"]["value"] == pytest.approx(report.matched[name])
