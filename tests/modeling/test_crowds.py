"""Crowded images, with the small released detectors on a grid of coloured tiles."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torchvision.ops import box_iou

import probdet
from probdet.data.images import read_image
from probdet.inference.export import export
from probdet.modeling import caps

V1 = Path(__file__).parents[1] / "released/v1"
WITH_NMS = ["retinanet", "faster_rcnn"]


def load(detector, *options):
    options = ["INPUT.MIN_SIZE_TEST", 0, *options]
    return probdet.Predictor.load(V1 / f"{detector}.pth", device="cpu", raw=True, options=options)


def crowd(rows, columns):
    """An image with a tile of 32 px in each cell of 48 px, and the tiles' corners."""
    cell = np.full((48, 48, 3), 40, np.uint8)
    cell[8:40, 8:40] = (80, 200, 110)
    corner = 8 + 48 * torch.cartesian_prod(torch.arange(columns), torch.arange(rows)).float()
    return np.tile(cell, (rows, columns, 1)), torch.cat([corner, corner + 32], 1)


def recall(boxes, objects):
    return (box_iou(torch.tensor(boxes).float(), objects).amax(0) >= 0.5).float().mean().item()


@pytest.mark.parametrize("detector", WITH_NMS)
@pytest.mark.parametrize("grid", [(10, 15), (50, 60)])
def test_every_object_of_a_crowd_is_detected(detector, grid):
    pixels, objects = crowd(*grid)
    assert recall(load(detector)(pixels).mean, objects) == 1


@pytest.mark.parametrize("detector", WITH_NMS)
def test_one_exported_graph_serves_crowded_and_ordinary_images(detector, tmp_path):
    predictor = load(detector)
    export(predictor, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    pixels, objects = crowd(30, 40)
    assert recall(session.run(["boxes"], {"image": pixels})[0], objects) == 1
    for pixels in (read_image(V1 / "scene.png"), np.full((96, 96, 3), 40, np.uint8)):
        boxes = session.run(["boxes"], {"image": pixels})[0]
        np.testing.assert_allclose(boxes, predictor(pixels).mean, atol=1e-2)


@pytest.mark.parametrize("detector", WITH_NMS)
def test_an_ordinary_image_is_as_with_fixed_caps(detector):
    fixed = load(detector, "PROBDET.FIXED_CAPS", caps.CAP_KEYS)(V1 / "scene.png")
    np.testing.assert_array_equal(load(detector)(V1 / "scene.png").mean, fixed.mean)


@pytest.mark.parametrize("detector", WITH_NMS)
def test_a_cap_that_the_user_chose_holds(detector):
    pixels = crowd(10, 15)[0]
    assert len(load(detector, caps.DETECTIONS, 120)(pixels)) == 120
    assert len(load(detector, "PROBDET.FIXED_CAPS", (caps.DETECTIONS,))(pixels)) == 100
    assert len(load(detector, caps.DETECTIONS, 100)(pixels)) == 100
    if detector == "faster_rcnn":
        assert len(load(detector, "MODEL.RPN.POST_NMS_TOPK_TEST", 20)(pixels)) <= 3 * 20


def test_the_limit_takes_any_scores():
    model = load("faster_rcnn").members[0].model
    scores = np.r_[np.full(300, 0.1), np.full(150, 0.9)]
    assert model.detection_limit(scores[::-1]) == model.detection_limit(torch.tensor(scores)) == 150
    assert model.detection_limit(scores[:310]) == model.detection_limit(scores[:0]) == 100


def test_detr_says_once_that_its_queries_are_used_up(monkeypatch):
    messages = []
    monkeypatch.setattr(caps.logger, "warning", messages.append)
    caps.warn_once.cache_clear()
    predictor = load("detr")
    predictor(V1 / "scene.png")
    assert not messages
    predictor.members[0].model.classifier.bias[0] += 100
    for _ in range(2):
        predictor(V1 / "scene.png")
    assert len(messages) == 1
    assert "MODEL.DETR.NUM_QUERIES" in messages[0]
