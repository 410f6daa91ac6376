"""Slow, plain implementations to check the real ones against. They share no code with them."""

import contextlib
import io
from collections import Counter

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from probdet.structures import Classes, GroundTruth, Images, Predictions


def pycocotools_evaluation(gt_path, predictions_path, limit=100, taus=None):
    with contextlib.redirect_stdout(io.StringIO()):
        gt = COCO(str(gt_path))
        evaluation = COCOeval(gt, gt.loadRes(str(predictions_path)), "bbox")
        evaluation.params.maxDets[-1] = limit
        if taus:
            evaluation.params.iouThrs = np.array(taus)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation


def area(box):
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def shared(a, b):
    return area([max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])])


def iou(a, b):
    return shared(a, b) / (area(a) + area(b) - shared(a, b))


def partition_counts(gt, predictions, tau):
    """The default protocol's counts at one IoU threshold."""
    counts, taken, touched = Counter(), set(), set()
    for d in np.argsort(-predictions.score, kind="stable"):
        box = predictions.mean[d]
        here = np.flatnonzero(gt.images.id[gt.image] == predictions.image_id[d])
        overlaps = [(iou(box, gt.box[o]), -o) for o in here if not gt.crowd[o]]
        value, nearest = max(overlaps, default=(0, None))
        own_class = [o for o in here if gt.classes.ids[gt.label[o]] == predictions.category_id[d]]
        if value < 0.5 and any(
            gt.crowd[o] and shared(box, gt.box[o]) >= area(box) / 2 for o in own_class
        ):
            counts["ignored"] += 1
            continue
        if value > 0.1:
            touched.add(nearest)
        if value < 0.5:
            counts["localization_error" if value > 0.1 else "false_positive"] += 1
        elif value >= tau:
            counts["duplicate" if nearest in taken else "true_positive"] += 1
            taken.add(nearest)
    counts["missed"] = (~gt.crowd).sum() - len(touched)
    return counts


def best_f1_threshold(gt, predictions):
    """The highest score of greatest F1, with greedy matching within classes at an IoU of 0.5."""
    taken, outcomes = set(), []
    for d in np.argsort(-predictions.score, kind="stable"):
        box = predictions.mean[d]
        here = gt.images.id[gt.image] == predictions.image_id[d]
        own = np.flatnonzero(here & (gt.classes.id_column[gt.label] == predictions.category_id[d]))
        free = [(iou(box, gt.box[o]), o) for o in own if not gt.crowd[o] and o not in taken]
        value, nearest = max(free, default=(0, None))
        if value >= 0.5:
            taken.add(nearest)
        elif any(gt.crowd[o] and shared(box, gt.box[o]) >= area(box) / 2 for o in own):
            continue
        outcomes.append((predictions.score[d], value >= 0.5))

    def f1(threshold):
        kept = [correct for score, correct in outcomes if score >= threshold]
        return 2 * sum(kept) / (len(kept) + (~gt.crowd).sum())

    return max({score for score, _ in outcomes}, key=lambda score: (f1(score), score))


def perfect_crowd(objects, classes=1):
    """One image with a grid of objects of the first class, and an exact detection of each."""
    corner = 30.0 * np.stack(np.divmod(np.arange(objects), 60), 1) + 5
    box, zeros = np.hstack([corner, corner + 20]), np.zeros(objects, int)
    images = Images.of([1], ["1.jpg"], [2000], [2000])
    names = Classes(tuple(range(1, classes + 1)), tuple("abc"[:classes]))
    gt = GroundTruth(zeros, zeros, box, np.full(objects, 400.0), zeros > 0, images, names)
    return gt, Predictions(zeros + 1, zeros + 1, np.linspace(0.99, 0.6, objects), box)


def assert_close(found, expected, tolerance, energy_tolerance=None, path=""):
    """Every figure of `expected`, relatively."""
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_close(found[key], value, tolerance, energy_tolerance, f"{path}{key}.")
        else:
            allowed = energy_tolerance if energy_tolerance and key == "reg_energy" else tolerance
            assert abs(found[key] - value) <= allowed * abs(value), (path + key, found[key], value)


def assert_same_predictions(a, b, atol=1e-9):
    assert a.image_id.tolist() == b.image_id.tolist()
    assert a.category_id.tolist() == b.category_id.tolist()
    assert a.extras.keys() == b.extras.keys()
    pairs = [
        (getattr(a, name), getattr(b, name)) for name in ("score", "mean", "covariance", "probs")
    ]
    for ours, theirs in pairs + [(a.extras[name], b.extras[name]) for name in a.extras]:
        assert (ours is None) == (theirs is None)
        if ours is not None and ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, atol=atol, rtol=atol)
        elif ours is not None:
            assert ours.tolist() == theirs.tolist()
