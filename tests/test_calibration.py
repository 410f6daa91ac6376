import contextlib
import json

import numpy as np
import pytest
from workload import make_workload

import probdet
from probdet.calibration import Calibration, Certificate, certify, learn_then_test
from probdet.calibration.ranking import Ranking
from probdet.calibration.risk import risk_coverage
from probdet.data import Classes, GroundTruth, Images, Predictions, align, coco
from probdet.evaluation import bootstrap


def miscalibrated(seed, softmax=True):
    gt, found = make_workload(150, classes=3, objects=4, detections=10, softmax=softmax, seed=seed)
    return gt, found.replace(covariance=found.covariance / 9)


@pytest.fixture(scope="module")
def calibration():
    return Calibration.fit(*miscalibrated(0))


def test_a_known_distortion_is_undone(calibration):
    gt, found = miscalibrated(1)
    calibrated = calibration.apply(found)
    confident = found.score >= calibration.score_threshold
    assert np.median((calibrated.sigma / found.sigma)[confident]) == pytest.approx(3, rel=0.15)
    report = probdet.evaluate(gt, calibrated[confident], score_threshold=0)
    assert report.regions_calibrated
    assert report.matched["coverage_90"] == pytest.approx(0.9, abs=0.04)
    assert probdet.evaluate(gt, calibrated).ap == probdet.evaluate(gt, found).ap


@pytest.mark.parametrize("softmax", [True, False])
def test_class_vectors_follow_the_scores(softmax, calibration):
    found = calibration.apply(miscalibrated(1, softmax)[1])
    np.testing.assert_allclose(
        found.probs[np.arange(len(found)), found.category_id - 1], found.score, rtol=1e-6
    )
    assert found.probs.min() >= 0
    assert not softmax or abs(found.probs.sum(1) - 1).max() < 1e-5


def test_the_score_map_keeps_every_order(calibration):
    scores = np.r_[0, 1e-9, np.linspace(0.001, 0.999, 999), 1 - 1e-7, 1 - 6e-8, 1]
    assert (np.diff(calibration.scores(scores)) > 0).all()


def test_files_and_refusals(calibration, tmp_path, write):
    found = miscalibrated(1)[1]
    calibration.save(tmp_path / "c.json")
    assert Calibration.load(tmp_path / "c.json") == calibration
    assert len(calibration.apply(found[:0])) == 0
    for wrong, message in [
        (calibration.apply(found), "but the predictions are of calibrated"),
        (found.with_metadata(model="another"), "are of another"),
        (found.replace(covariance=None), "lacks columns"),
    ]:
        with pytest.raises(probdet.InputError, match=message):
            calibration.apply(wrong)
    with pytest.raises(probdet.InputError, match="version 7"):
        Calibration.load(write("new.json", calibration.to_dict() | {"version": 7}))
    with pytest.raises(probdet.InputError, match="not a probdet certificate"):
        Certificate.load(tmp_path / "c.json")
    with pytest.raises(probdet.InputError, match="Use more images"):
        Calibration.fit(*make_workload(1, objects=3))


def test_hardness_wins_where_the_score_is_blind():
    """The workload's duplicates score as high as true positives; only neighbours reveal them."""
    (gt, found), calibration = miscalibrated(1), Calibration.fit(*miscalibrated(0))
    assert calibration.hardness.winner == "fitted"
    assert (
        risk_coverage(gt, calibration.apply(found), 0.8, 100).orders["difference"]["area"]["high"]
        < 0
    )


@pytest.mark.parametrize(
    ("dropped", "energy"), [({}, 21.0), ({"covariance": None, "probs": None}, 21.8)]
)
def test_on_real_detections(dropped, energy, data, detr_files):
    fit = probdet.read_predictions(data / "predictions/detr_fit.json").replace(**dropped)
    test = probdet.read_predictions(detr_files[1]).replace(**dropped)
    calibrated = Calibration.fit(data / "coco/annotations/fit.json", fit).apply(test)
    report = probdet.evaluate(
        detr_files[0], calibrated[test.score >= 0.7], score_threshold=0, metrics=["laece"]
    )
    assert report.matched["reg_energy"] <= energy
    assert report.further["laece"]["dece"] <= 0.05
    for level, slack in ((50, 0.05), (90, 0.03), (95, 0.03)):
        assert report.matched[f"coverage_{level}"] == pytest.approx(level / 100, abs=slack)
    assert (
        probdet.evaluate(detr_files[0], calibrated).ap["AP"]
        >= probdet.evaluate(detr_files[0], test).ap["AP"]
    )


def clustered(images, seed):
    """Detections in a row of separate cells. A bad image makes all of its boxes worse together."""
    rng = np.random.default_rng(seed)
    image = np.repeat(np.arange(images), rng.integers(0, 8, images))
    cell = np.arange(len(image)) - image.searchsorted(image)
    box = cell[:, None] * [400.0, 0, 400, 0] + [100, 100, 300, 300]
    trouble, score = rng.normal(0, 1.5, images)[image], rng.random(len(image))
    correct = rng.random(len(image)) < 1 / (1 + np.exp(1.5 - 7 * score + trouble))
    mean = box + rng.normal(size=box.shape) * np.exp(trouble / 3)[:, None]
    table = Images.of(
        list(range(images)),
        [f"clip{i // 4}/{i}.jpg" for i in range(images)],
        [4000] * images,
        [400] * images,
    )
    gt = GroundTruth(
        image,
        0 * image,
        box,
        np.full(len(box), 4e4),
        np.zeros(len(box), bool),
        table,
        Classes((1,), ("a",)),
    )
    return (
        gt[correct],
        Predictions(image, 0 * image + 1, score, mean, np.tile(np.eye(4), (len(box), 1, 1))),
        correct,
    )


@pytest.mark.parametrize("max_accepted", [None, 3])
def test_violations_stay_within_delta_when_errors_cluster(max_accepted):
    truth, population, correct = clustered(8000, seed=999)
    true_box = np.zeros_like(population.mean)
    true_box[correct] = truth.box
    violations, coverages, kept = [], [], []
    for seed in range(200):
        try:
            certificate = certify(
                *clustered(300, seed)[:2], 0.85, 0.9, 0.9, max_accepted=max_accepted
            )
        except probdet.InputError:
            continue
        extras = certificate.apply(population).extras
        accepted, hits = (
            np.bincount(population.image_id, x)
            for x in (extras["accepted"], extras["accepted"] & correct)
        )
        weight = np.minimum(1, 3 / accepted.clip(min=1))
        violations.append(weight @ hits / (weight @ accepted) < 0.85)
        inside = ((extras["interval_low"] <= true_box) & (true_box <= extras["interval_high"])).all(
            1
        )
        coverages.append(inside[extras["accepted"] & correct].mean())
        kept.append(hits.sum() / correct.sum())
    assert len(violations) > 150
    assert sum(violations) <= 0.1 * 200
    assert np.mean(coverages) >= 0.9
    assert np.mean(kept) > 0.5


def test_the_test_holds_its_level_at_the_boundary():
    rng = np.random.default_rng(0)
    sets = (
        np.where(rng.random((2, 200, 1)) < 0.1, -0.9, 0.1) for _ in range(2000)
    )  # the mean is 0
    assert (
        np.mean([learn_then_test.loosest_certified(*pair, 0.1) is not None for pair in sets]) <= 0.1
    )


def test_too_little_data_says_how_much_would_do():
    with pytest.raises(probdet.InputError, match=r"It would take about \d+ images") as refusal:
        certify(*clustered(100, 0)[:2], 0.9)
    needed = int(str(refusal.value).split("about ")[1].split()[0])
    passed = 0
    for seed in range(1, 21):
        with contextlib.suppress(probdet.InputError):
            passed += bool(certify(*clustered(needed, seed)[:2], 0.9))
    assert needed < 1000
    assert passed > 10
    gt, found, _ = clustered(200, 0)
    with pytest.raises(probdet.InputError, match="lower the target"):
        certify(gt[:0], found, 0.9)


def test_sequences_stay_whole():
    certificate = certify(*clustered(800, 0)[:2], 0.8, sequence_pattern="^[^/]+")
    assert certificate.images == {"design": 160, "test": 440, "intervals": 200}
    assert "new sequences" in " ".join(certificate.statement)
    with pytest.raises(probdet.InputError, match="from 1 sequences"):
        certify(*clustered(800, 0)[:2], 0.8, sequence_pattern="clip")


def test_what_was_fitted_on_the_same_images_is_not_certified(calibration):
    gt, found = miscalibrated(0)
    certificate = certify(gt, calibration.apply(found), 0.4)
    assert (certificate.order, certificate.intervals.scale) == ("score", "size")


def test_other_images_with_the_same_ids_are_not_taken_for_those_fitted_on(calibration):
    gt, found = miscalibrated(1)
    found = calibration.apply(found)
    for folder, reused in (("", True), ("images/", True), ("test-", False)):
        named = gt.replace(images=gt.images.replace(file_name=folder + gt.images.file_name))
        assert (certify(named, found, 0.4).order == "score") == reused
        assert ("flatter it" in str(probdet.evaluate(named, found))) == reused
    unnamed = gt.replace(images=Images.of(gt.images.id.tolist(), [""] * len(gt.images)))
    assert certify(unnamed, found, 0.4).order == "score"
    twice = Calibration.fit(named, found).apply(found)
    assert certify(gt, twice, 0.4).order == certify(named, twice, 0.4).order == "score"


@pytest.mark.parametrize("images", [40, 3000])  # the larger is resampled in coarser steps
def test_resampled_risk_equals_counting_repeated_detections(images):
    gt, found, correct = clustered(images, 0)
    weights = next(bootstrap.resamples(images, 3))
    order = np.argsort(-found.score)
    ours = Ranking(align(gt, found), found.score).resampled(0.9, weights)
    for column, (area, kept, *curve) in zip(weights.T.astype(int), ours, strict=True):
        repeats = column[found.image_id[order]]
        wrong = np.repeat(~correct[order], repeats)
        risk = wrong.cumsum() / np.arange(1, len(wrong) + 1)
        ends = repeats.cumsum()[repeats > 0]  # a detection's copies are accepted together
        assert area == pytest.approx(
            np.average(risk[ends - 1], weights=repeats[repeats > 0]), abs=1e-4
        )
        assert kept == pytest.approx(ends[risk[ends - 1] <= 0.1 + 1e-12].max(), rel=2e-3)
        assert curve[-1] == pytest.approx(wrong.mean())


def test_intervals_of_counts_and_shares_stay_within_their_limits():
    figures = risk_coverage(*make_workload(300, seed=5), 0.9).orders["score"]
    assert 0 == figures["kept"]["low"] < figures["kept"]["high"]
    assert all(0 <= point["low"] <= point["high"] <= 1 for point in figures["risk"])


def test_from_the_command_line(probdet_cli, tmp_path):
    gt, found, _ = clustered(400, 0)
    files = tmp_path / "gt.json", tmp_path / "p.parquet"
    coco.write(gt, files[0])
    probdet.write_predictions(found, files[1])
    assert "Not guaranteed" in probdet_cli(
        "certify", *files, "--target-precision", 0.85, "--out", tmp_path / "c.json"
    )
    probdet_cli("calibrate", "apply", tmp_path / "c.json", files[1], "--out", tmp_path / "q.json")
    assert (
        probdet.evaluate(files[0], tmp_path / "q.json").further["certificate"]["precision"] > 0.85
    )
    probdet_cli(
        "calibrate", "risk", *files, "--json", tmp_path / "r.json", "--plot", tmp_path / "r.png"
    )
    risk = json.loads((tmp_path / "r.json").read_text())["orders"]["score"]["risk"]
    assert risk[-1]["value"] == pytest.approx(1 - len(gt) / len(found))
