import numpy as np
import pytest
from reference import pycocotools_evaluation
from workload import make_workload

from probdet.data import align, write_predictions
from probdet.data.formats import coco
from probdet.evaluation.matching.greedy import match_greedily_at
from probdet.evaluation.metrics.coco_ap import COCO_TAUS


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("detections", [30, 260])  # the latter passes COCO's limit in one class
def test_verdicts_equal_pycocotools_matches(seed, detections, tmp_path):
    gt, found = make_workload(6, classes=2, detections=detections, seed=seed)
    gt = gt.replace(crowd=np.arange(len(gt)) % 5 == 0)
    coco.write(gt, tmp_path / "gt.json")
    write_predictions(found, tmp_path / "found.json")
    theirs = pycocotools_evaluation(tmp_path / "gt.json", tmp_path / "found.json")
    counts, correct = np.zeros((2, len(COCO_TAUS), len(found)), bool)
    for image in filter(None, theirs.evalImgs):
        if image["aRng"] == theirs.params.areaRng[0]:
            rows = np.array(image["dtIds"], int) - 1
            counts[:, rows] = np.logical_not(image["dtIgnore"])
            correct[:, rows] = counts[:, rows] & (image["dtMatches"] > 0)
    ours = list(match_greedily_at(align(gt, found), COCO_TAUS))
    assert correct.any()
    assert not counts.all()
    np.testing.assert_array_equal([at_tau.not_ignored for at_tau in ours], counts)
    np.testing.assert_array_equal([at_tau.correct for at_tau in ours], correct)
