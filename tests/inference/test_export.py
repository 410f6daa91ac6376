import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import DETECTORS
from PIL import Image

import probdet
from probdet.inference.export import export

TWO_LEVELS = Path(__file__).parents[1] / "released/v1/retinanet.pth"
BLANK = np.full((96, 96, 3), 40, np.uint8)


def unresized(model, *options):
    options = ["INPUT.MIN_SIZE_TEST", 0, *options]
    return probdet.Predictor.load(model, device="cpu", raw=True, options=options)


def run(session, pixels):
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"image": pixels}), strict=True))


@pytest.mark.parametrize("detector", [*DETECTORS, "two levels"])
def test_onnx_agrees_with_pytorch_at_several_sizes(
    detector, trained, scenes, probdet_cli, tmp_path
):
    model = trained(detector) if detector in DETECTORS else TWO_LEVELS
    probdet_cli("export", model, "--out", tmp_path / "model.onnx")
    session, predictor = onnxruntime.InferenceSession(tmp_path / "model.onnx"), unresized(model)
    stored = json.loads(session.get_modelmeta().custom_metadata_map["probdet"])
    assert stored["classes"]["names"] == ["red", "green", "blue"]
    scene = Image.open(scenes["test"].with_name("test_00000.png"))
    resized = (np.array(scene.resize(size)) for size in (scene.size, (171, 115), (100, 150)))
    for pixels in (*resized, BLANK):
        found, expected = run(session, pixels), predictor(pixels)
        assert len(expected) or pixels is BLANK
        np.testing.assert_array_equal(found["labels"] + 1, expected.category_id)
        np.testing.assert_allclose(found["boxes"], expected.mean, atol=1e-2)
        np.testing.assert_allclose(found["probs"], expected.probs, atol=1e-4)
        np.testing.assert_allclose(found["covariances"], expected.covariance, rtol=2e-3, atol=2e-3)
        np.testing.assert_allclose(found["hardness"], expected.extras["hardness"], atol=1e-4)


@pytest.mark.parametrize("detector", ["retinanet", "faster_rcnn"])
def test_an_image_with_no_candidates_gives_empty_outputs(detector, trained, scenes, tmp_path):
    node = "RETINANET" if detector == "retinanet" else "ROI_HEADS"
    predictor = unresized(trained(detector), f"MODEL.{node}.SCORE_THRESH_TEST", 0.6)
    export(predictor, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    found = run(session, BLANK)
    assert (found["boxes"].shape, found["covariances"].shape) == ((0, 4), (0, 4, 4))
    scene = np.array(Image.open(scenes["test"].with_name("test_00000.png")))
    assert len(run(session, scene)["boxes"]) == len(predictor(scene)) > 0
    # ONNX Runtime 1.20 and 1.30 do not reduce a negative axis of an empty tensor.
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    constants = {n.output[0]: n.attribute[0].t for n in nodes if n.op_type == "Constant"}
    for node in (node for node in nodes if node.op_type.startswith("Reduce")):
        axes = [axis for attribute in node.attribute for axis in attribute.ints]
        axes += [onnx.numpy_helper.to_array(constants[name]).min() for name in node.input[1:]]
        assert min(axes, default=0) >= 0, node.name
