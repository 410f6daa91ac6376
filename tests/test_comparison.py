import json

import numpy as np
import pytest
from workload import make_workload

import probdet
from probdet.data import Images, Predictions, coco
from probdet.evaluation.resampled_report import ResampledReport


@pytest.mark.parametrize(("columns", "kind"), [(1, "f8"), (200, "f4")])
def test_a_weighted_resample_equals_evaluating_repeated_images(columns, kind):
    gt, found = make_workload(15, classes=3, detections=25)
    drawn = np.sort(np.random.default_rng(0).integers(15, size=15))
    objects = [
        gt[gt.image == old].replace(image=np.full((gt.image == old).sum(), new))
        for new, old in enumerate(drawn)
    ]
    repeated_gt = (
        type(gt).concatenate(objects).replace(images=Images.of(list(range(15)), [""] * 15))
    )
    repeated = Predictions.concatenate([found[25 * i : 25 * i + 25] for i in drawn]).replace(
        image_id=np.arange(15).repeat(25)
    )
    expected = probdet.evaluate(repeated_gt, repeated, score_threshold=0.3)
    weights = np.bincount(drawn, minlength=15)[:, None].repeat(columns, 1).astype(kind)
    ours = ResampledReport(probdet.evaluate(gt, found, score_threshold=0.3))(weights)
    for name, value in (
        expected.matched | {k: expected.ap[k] for k in ("AP", "AP50", "AP75")}
    ).items():
        assert ours[name][0] == pytest.approx(value), name


def test_only_real_differences_are_marked(tmp_path, probdet_cli):
    gt, found = make_workload(60, classes=3, detections=20)
    coco.write(gt, tmp_path / "gt.json")
    files = [tmp_path / "honest.parquet", tmp_path / "a|b.json"]
    probdet.write_predictions(found, files[0])
    probdet.write_predictions(found.replace(covariance=found.covariance / 25), files[1])
    outputs = ["--json", tmp_path / "c.json", "--html", tmp_path / "c.html"]
    outputs += ["--markdown", tmp_path / "c.md"]
    printed = probdet_cli("compare", tmp_path / "gt.json", *files, "--resamples", 200, *outputs)

    metrics = json.loads((tmp_path / "c.json").read_text())["metrics"]
    assert metrics["AP"]["honest"]["value"] == pytest.approx(probdet.evaluate(gt, found).ap["AP"])
    assert (
        metrics["AP"]["honest"]["low"]
        < metrics["AP"]["honest"]["value"]
        < metrics["AP"]["honest"]["high"]
    )
    assert metrics["AP"]["a|b"]["difference"] == {
        "value": 0,
        "low": 0,
        "high": 0,
        "significant": False,
    }
    assert metrics["reg_nll"]["a|b"]["difference"]["low"] > 0
    assert "*" in next(line for line in printed.splitlines() if line.startswith("box NLL"))
    assert r"a\|b" in (tmp_path / "c.md").read_text()
    assert "lower in entropy" in (tmp_path / "c.html").read_text()
