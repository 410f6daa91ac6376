"""Tables made from other libraries' objects, against those libraries and against files."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from simulated_detections import miscalibrated

import probdet
from probdet import GroundTruth, Predictions

BOXES, SCORES, LABELS = [[10.0, 20, 110, 90], [200, 100, 320, 300]], [0.75, 0.5], [2, 0]
SIZE = 640, 480


def assert_is_the_example(predictions):
    assert predictions.mean.tolist() == BOXES
    assert (predictions.score.tolist(), predictions.category_id.tolist()) == (SCORES, LABELS)
    images = predictions.metadata.images
    assert (images.width[0], images.height[0]) == SIZE


def test_lists_arrays_and_tensors_give_the_same():
    for convert in (list, np.float32, lambda x: torch.tensor(x).bfloat16().requires_grad_()):
        assert_is_the_example(Predictions.from_arrays(*map(convert, (BOXES, SCORES, LABELS)), SIZE))
    assert Predictions.from_arrays([], [], [], SIZE).mean.shape == (0, 4)
    named = Predictions.from_arrays(BOXES, SCORES, np.array(["c", "a"]), SIZE, class_names="abc")
    assert_is_the_example(named)


def test_other_libraries_detections():
    import supervision
    from detectron2.structures import Boxes, Instances

    boxes, scores, labels = map(torch.tensor, (BOXES, SCORES, LABELS))
    instances = Instances(SIZE[::-1], pred_boxes=Boxes(boxes), scores=scores, pred_classes=labels)
    assert_is_the_example(Predictions.from_detectron2({"instances": instances}))
    output = {"boxes": boxes, "scores": scores, "labels": labels}
    assert_is_the_example(Predictions.from_torchvision(output, image_size=SIZE))
    assert_is_the_example(Predictions.from_transformers(output, image_size=SIZE))
    theirs = supervision.Detections.from_detectron2({"instances": instances})
    theirs.tracker_id = np.array([7, 8])
    ours = Predictions.from_supervision(theirs, image_size=SIZE, covariances=[np.eye(4)] * 2)
    assert_is_the_example(ours)
    back = ours.to_supervision()[1:]
    assert (back.xyxy.tolist(), back.class_id[0], back.tracker_id[0]) == (BOXES[1:], 0, 8)
    assert back.data["covariance"].shape == (1, 4, 4)
    assert not len(Predictions.from_supervision(supervision.Detections.empty()).to_supervision())


def test_other_libraries_ground_truth():
    import supervision
    from detectron2.structures import Boxes, Instances
    from torchvision.tv_tensors import BoundingBoxes
    from transformers import DetrImageProcessor

    xywh = [[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in BOXES]
    objects = [{"bbox": b, "category_id": k, "area": 1} for b, k in zip(xywh, LABELS, strict=True)]
    annotations = {"image_id": 0, "annotations": objects}
    processed = DetrImageProcessor()(np.zeros((480, 640, 3), "u1"), annotations=annotations)
    boxes, labels = torch.tensor(BOXES), torch.tensor(LABELS)
    target = {"boxes": BoundingBoxes(xywh, format="XYWH", canvas_size=SIZE[::-1]), "labels": labels}
    detections = supervision.Detections(np.array(BOXES), class_id=np.array(LABELS))
    for gt in (
        GroundTruth.from_detectron2(
            Instances(SIZE[::-1], gt_boxes=Boxes(boxes), gt_classes=labels)
        ),
        GroundTruth.from_torchvision(target),
        GroundTruth.from_transformers(processed["labels"][0]),
        GroundTruth.from_supervision(detections, image_size=SIZE),
    ):
        np.testing.assert_allclose(gt.box, BOXES, atol=0.2)  # the processor rounds its new size
        assert gt.classes.id_column[gt.label].tolist() == LABELS
        assert (gt.images.width[0], gt.images.height[0]) == SIZE


@pytest.mark.parametrize("with_ids", [False, True])
def test_images_joined_one_by_one_give_the_report_of_the_whole(with_ids):
    gt, whole = miscalibrated(0)
    whole = whole[whole.score > 0.6]  # some images then have none
    truths, frames = [], []
    for row, image_id in enumerate(gt.images.id):
        objects, frame = gt[gt.image == row], whole[whole.image_id == image_id]
        options = {"image_size": (640, 640), "image_id": image_id if with_ids else None}
        truths.append(
            GroundTruth.from_arrays(objects.box, objects.label + 1, crowd=objects.crowd, **options)
        )
        columns = frame.mean, frame.score, frame.category_id
        frames.append(
            Predictions.from_arrays(
                *columns, covariances=frame.covariance, probs=frame.probs, **options
            )
        )
    joined = probdet.evaluate(GroundTruth.concatenate(truths), Predictions.concatenate(frames))
    expected = probdet.evaluate(gt, whole)
    assert (joined.images, joined.ap, joined.counts) == (150, expected.ap, expected.counts)
    assert joined.matched == expected.matched


def test_a_class_that_no_object_has_is_a_false_positive():
    gt = GroundTruth.from_arrays(BOXES[:1], LABELS[:1], SIZE)
    report = probdet.evaluate(gt, Predictions.from_arrays(BOXES, SCORES, LABELS), score_threshold=0)
    assert (report.counts["true_positive"], report.counts["false_positive"]) == (1, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"boxes": [[100, 100, 20, 30]] * 2}, "not a width and a height"),
        ({"boxes": np.divide(BOXES, 640)}, "fractions of the image"),
        ({"boxes": [BOXES]}, r"`boxes` must have the shape \(N, 4\)"),
        ({"scores": [0.5]}, "`scores` must have the shape"),
        ({"scores": [0.5, np.nan]}, "record 1: score is NaN"),
        ({"labels": [0.5, 1]}, "whole numbers"),
        ({"class_names": ["a", "b"]}, "are not among the 2"),
        ({"image_size": (480, 640, 3)}, "`image_size` must have the shape"),
        ({"covariances": [-np.eye(4)] * 2}, "not positive semi-definite"),
    ],
)
def test_bad_arrays_are_explained(changes, message):
    with pytest.raises(probdet.InputError, match=message):
        Predictions.from_arrays(**{"boxes": BOXES, "scores": SCORES, "labels": LABELS} | changes)


def test_no_other_library_is_imported():
    code = (
        "import sys, probdet; probdet.Predictions.from_arrays([[0, 0, 9, 9]], [1], [1]); "
        "assert not {'torch', 'supervision', 'transformers', 'detectron2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
