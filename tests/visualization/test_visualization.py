import numpy as np
import pytest
from PIL import Image
from test_drawing import lopsided_mixture
from workload import make_workload

import probdet
from probdet.distributions import Gaussian
from probdet.structures import Classes, Predictions
from probdet.visualization import figures
from probdet.visualization.html import write_html

HOSTILE = "<img src=x onerror=document.title='run'>$\\oops$"


def report_on_errors_from(family, overconfidence=1):
    """The true boxes are drawn from the predicted distribution, then moved further out."""
    gt, _ = make_workload(1, classes=1, detections=1)
    boxes = 3000.0 * np.indices((40, 40)).reshape(2, -1).T[:, [0, 1, 0, 1]] + [0, 0, 900, 900]
    scale = np.geomspace(0.3, 2, len(boxes))
    if family == "gaussian":
        distribution = Gaussian(boxes, scale[:, None, None] ** 2 * (np.eye(4) + 0.5))
    else:
        distribution = lopsided_mixture(boxes, scale)
    true = boxes + overconfidence * (distribution.sample(1, seed=0)[0] - boxes)
    gt = gt[np.zeros(len(boxes), int)].replace(box=true, crowd=np.zeros(len(boxes), bool))
    gt = gt.with_sizes(np.array([200_000]), np.array([200_000]))
    ids = gt.images.id[gt.image], gt.classes.id_column[gt.label]
    predictions = Predictions(*ids, np.full(len(gt), 0.9), boxes).with_distribution(distribution)
    return probdet.evaluate(gt, predictions, score_threshold=0.5)


@pytest.mark.parametrize("family", ["gaussian", "mixture"])
@pytest.mark.parametrize("overconfidence", [1, 2])
def test_only_a_true_distribution_lies_on_the_diagonals(family, overconfidence):
    report = report_on_errors_from(family, overconfidence)
    stated, held = figures.box_reliability(report).axes[0].lines[0].get_data()
    assert held[90] == pytest.approx(report.matched["coverage_90"], abs=1e-3)
    assert (abs(held - stated).max() < 0.04) == (overconfidence == 1)
    spread, error = figures.error_against_sigma(report).axes[0].lines[0].get_data()
    assert (abs(np.log(error / spread).mean()) < 0.08) == (overconfidence == 1)


@pytest.mark.filterwarnings("error:Glyph")
def test_a_legend_has_no_missing_glyphs(tmp_path):
    report = probdet.evaluate(*make_workload(3, classes=2, detections=10))
    figures.save(figures.class_reliability({"modèle Ж 猫 ⌖": report}), tmp_path / "plot.png")
    assert Image.open(tmp_path / "plot.png").size == (720, 555)


def test_the_report_names_and_counts_unusable_images(scenes, tmp_path):
    gt = probdet.read_ground_truth(scenes["test"])
    missing, resized, intact = gt.images.file_name[:3]
    Image.new("RGB", (50, 40)).save(tmp_path / resized)
    Image.open(scenes["test"].with_name(intact)).save(tmp_path / intact)
    boxes = np.tile([0.0, 0, 2, 2], (3, 1))
    strays = Predictions(gt.images.id[:3], np.ones(3, int), np.full(3, 0.9), boxes)
    write_html(probdet.evaluate(gt, strays, score_threshold=0.5), tmp_path / "r.html", tmp_path)
    html = (tmp_path / "r.html").read_text()
    assert "on 2 images could not be shown" in html
    assert missing in html
    assert f"{resized} is 50x40" in html
    assert html.count("data:image/jpeg") == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda p: p[:0],
        lambda p: p.replace(covariance=None, probs=None),
        lambda p: p.replace(covariance=0 * p.covariance),
        lambda p: p.with_distribution(lopsided_mixture(p.mean)),
        lambda p: p.with_distribution(lopsided_mixture(p.mean))[:0],
    ],
)
def test_a_report_needs_nothing_optional(change, tmp_path):
    gt, predictions = make_workload(5, classes=2, detections=10)
    write_html(probdet.evaluate(gt, change(predictions)), tmp_path / "r.html")
    assert (tmp_path / "r.html").read_text().count("data:image/png") == 5


def test_each_loss_is_least_at_the_true_sigma():
    for line in figures.loss_penalties().axes[0].lines:
        assert line.get_xdata()[line.get_ydata().argmin()] == pytest.approx(1)


def test_the_report_in_a_browser(page, scenes, tmp_path):
    gt = probdet.read_ground_truth(scenes["test"])
    gt = gt.replace(classes=Classes(gt.classes.ids, (HOSTILE, "green", "blue")))
    noise = np.random.default_rng(0).standard_t(2, gt.box.shape).clip(-8, 8)
    predictions = Predictions(
        gt.image,
        gt.label + 1,
        np.full(len(gt), 0.9),
        gt.box + noise,
        np.tile(np.eye(4), (len(gt), 1, 1)),
    )
    for result in (
        probdet.compare(gt, {HOSTILE: predictions, "b": predictions}, resamples=20),
        probdet.evaluate(gt, predictions),
    ):
        write_html(result, tmp_path / "r.html", scenes["test"].parent)
        page.goto((tmp_path / "r.html").as_uri())
        assert page.title() == "probdet on annotations.json"
        assert HOSTILE in page.inner_text("body")
        assert page.evaluate("[...document.images].filter(i => i.naturalWidth > 0).length") > 10
    assert "90% regions hold" in page.inner_text(".summary")
    assert page.refused == []
