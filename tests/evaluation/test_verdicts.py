import numpy as np
import pytest
from reference import perfect_crowd, pycocotools_evaluation
from workload import make_workload

import probdet
from probdet.data import align, write_predictions
from probdet.data.formats import coco
from probdet.evaluation.matching.greedy import match_greedily, match_greedily_at
from probdet.evaluation.matching.partitions import match_boxes
from probdet.evaluation.metrics import coco_ap
from probdet.evaluation.metrics.coco_ap import COCO_TAUS
from probdet.evaluation.report import detection_results


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("detections", [30, 260])  # the latter passes COCO's limit in one class
def test_verdicts_equal_pycocotools_matches(seed, detections, tmp_path):
    gt, predictions = make_workload(6, classes=2, detections=detections, seed=seed)
    gt = gt.replace(crowd=np.arange(len(gt)) % 5 == 0)
    coco.write(gt, tmp_path / "gt.json")
    write_predictions(predictions, tmp_path / "found.json")
    theirs = pycocotools_evaluation(tmp_path / "gt.json", tmp_path / "found.json")
    counts, correct = np.zeros((2, len(COCO_TAUS), len(predictions)), bool)
    for image in filter(None, theirs.evalImgs):
        if image["aRng"] == theirs.params.areaRng[0]:
            rows = np.array(image["dtIds"], int) - 1
            counts[:, rows] = np.logical_not(image["dtIgnore"])
            correct[:, rows] = counts[:, rows] & (image["dtMatches"] > 0)
    ours = list(match_greedily_at(align(gt, predictions), COCO_TAUS))
    assert correct.any()
    assert not counts.all()
    np.testing.assert_array_equal([at_tau.not_ignored for at_tau in ours], counts)
    np.testing.assert_array_equal([at_tau.correct for at_tau in ours], correct)


def test_a_detection_of_the_wrong_class_is_matched_but_not_correct():
    gt, predictions = perfect_crowd(3, classes=2)
    category = predictions.category_id.copy()
    category[1] = gt.classes.ids[1]
    report = probdet.evaluate(gt, predictions.replace(category_id=category), score_threshold=0)
    results = detection_results(report)
    assert results["object"].tolist() == [0, 1, 2]
    assert results["correct"].tolist() == [True, False, True]
    assert results["not_ignored"].all()


def test_classes_taken_a_few_at_a_time_give_cocos_figures(monkeypatch, tmp_path):
    gt, predictions = make_workload(30, classes=9)
    coco.write(gt, tmp_path / "gt.json")
    write_predictions(predictions, tmp_path / "p.json")
    monkeypatch.setattr(coco_ap, "_OBJECTS_PER_BATCH", 40)
    figures = probdet.evaluate(gt, predictions).ap.values()
    expected = pycocotools_evaluation(tmp_path / "gt.json", tmp_path / "p.json").stats
    assert [-1 if value is None else value for value in figures] == pytest.approx(expected)


def test_only_a_crowd_of_its_own_class_hides_a_loose_box():
    gt, _ = perfect_crowd(2, classes=2)
    gt = gt.replace(box=np.array([[0.0, 0, 10, 10], [0, 0, 99, 99]]), crowd=np.array([False, True]))
    boxes = np.array([[0.0, 0, 10, 30], [0, 0, 10, 30], [0, 0, 10, 12], [50, 50, 60, 60]])
    best, _, ignored = match_boxes(gt, np.zeros(4, int), boxes, np.array([0, 1, 0, 1]))
    assert best.tolist() == [-1, 0, 0, -1]
    assert ignored.tolist() == [True, False, False, False]


@pytest.mark.parametrize("seed", range(6))
def test_the_verdicts_at_half_equal_cocos_with_ties_and_crowds(seed):
    gt, predictions = make_workload(20, classes=2, objects=30, detections=120, seed=seed)
    # Coarse boxes and scores give equal IoUs, equal scores and IoUs of exactly 0.5.
    box, mean = (np.round(each / 40) * 40 + [0, 0, 40, 40] for each in (gt.box, predictions.mean))
    gt = gt.replace(box=box, crowd=np.arange(len(gt)) % 7 == 0)
    detections = align(gt, predictions.replace(mean=mean, score=predictions.score.round(1)))
    cocos = next(match_greedily_at(detections, [0.5], len(detections), capped=False))
    for ours, theirs in zip(match_greedily(detections, detections.score), cocos, strict=True):
        np.testing.assert_allclose(ours, theirs)
