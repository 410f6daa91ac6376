import shutil

import numpy as np
import pytest
from PIL import Image
from workload import make_workload

import probdet
from probdet.structures import Classes, Metadata, Predictions
from probdet.visualization import figures
from probdet.visualization.drawing import draw
from probdet.visualization.html import write_html
from probdet.visualization.regions import corner_ellipses, shown_region

HOSTILE = "<img src=x onerror=document.title='run'>$\\oops$"


def test_ellipses_lie_at_their_radius():
    found = make_workload(1, detections=5)[1]
    points = corner_ellipses(found.mean, found.covariance, 2.5)[:, 1] - found.mean[:, None, 2:]
    np.testing.assert_allclose(
        np.einsum("npi,nij,npj->np", points, np.linalg.inv(found.covariance[:, 2:, 2:]), points),
        2.5**2,
    )


def test_only_a_calibrated_region_is_called_90_percent():
    assert shown_region(Metadata()).name == "2 sigma"
    assert shown_region(Metadata(radii=(2, 7, 11))) == (7, "90% region")


def test_a_drawn_ellipse_reaches_two_sigma():
    one = np.ones(1, int)
    found = Predictions(
        one, one, one * 0.9, np.array([[200.0, 200, 400, 400]]), np.diag([900.0, 25, 1, 1])[None]
    )
    painted = np.array(draw(np.zeros((600, 600, 3), np.uint8), found)).any(2)
    assert (np.flatnonzero(painted[200])[0], np.flatnonzero(painted[:, 200])[0]) == pytest.approx(
        (140, 190), abs=1
    )


def test_draw_stays_inside_its_folder(scenes, write, probdet_cli, tmp_path):
    shutil.copy(scenes["test"].with_name("test_00000.png"), tmp_path / "a.png")
    gt = write(
        "data/gt.json",
        {"images": [{"id": 1, "file_name": "../a.png"}], "categories": [{"id": 1, "name": "a\nb"}]},
    )
    found = write(
        "p.json", [{"image_id": 1, "category_id": 1, "bbox": [5, 5, 50, 50], "score": 0.9}]
    )
    probdet_cli("draw", found, "--gt", gt, "--images", gt.parent, "--out", tmp_path / "out")
    assert Image.open(tmp_path / "out/a.png.drawn.jpg").size == (512, 512)


@pytest.mark.parametrize(
    "change",
    [
        lambda p: p[:0],
        lambda p: p.replace(covariance=None, probs=None),
        lambda p: p.replace(covariance=0 * p.covariance),
    ],
)
def test_a_report_needs_nothing_optional(change, tmp_path):
    gt, found = make_workload(5, classes=2, detections=10)
    write_html(probdet.evaluate(gt, change(found)), tmp_path / "r.html")
    assert (tmp_path / "r.html").read_text().count("data:image/png") == 5


def test_each_loss_is_least_at_the_true_sigma():
    for line in figures.loss_penalties().axes[0].lines:
        assert line.get_xdata()[line.get_ydata().argmin()] == pytest.approx(1)


def test_the_report_in_a_browser(page, scenes, tmp_path):
    gt = probdet.read_ground_truth(scenes["test"])
    gt = gt.replace(classes=Classes(gt.classes.ids, (HOSTILE, "green", "blue")))
    noise = np.random.default_rng(0).standard_t(2, gt.box.shape).clip(-8, 8)
    found = Predictions(
        gt.image,
        gt.label + 1,
        np.full(len(gt), 0.9),
        gt.box + noise,
        np.tile(np.eye(4), (len(gt), 1, 1)),
    )
    for result in (
        probdet.compare(gt, {HOSTILE: found, "b": found}, resamples=20),
        probdet.evaluate(gt, found),
    ):
        write_html(result, tmp_path / "r.html", scenes["test"].parent)
        page.goto((tmp_path / "r.html").as_uri())
        assert page.title() == "probdet on annotations.json"
        assert HOSTILE in page.inner_text("body")
        assert page.evaluate("[...document.images].filter(i => i.naturalWidth > 0).length") > 10
    assert "90% regions hold" in page.inner_text(".summary")
    assert page.refused == []
