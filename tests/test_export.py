import json

import numpy as np
import onnxruntime
import pytest
from conftest import DETECTORS
from PIL import Image

import probdet


@pytest.mark.parametrize("detector", DETECTORS)
def test_onnx_agrees_with_pytorch_at_several_sizes(
    detector, trained, scenes, probdet_cli, tmp_path
):
    probdet_cli("export", trained(detector), "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    stored = json.loads(session.get_modelmeta().custom_metadata_map["probdet"])
    assert stored["classes"]["names"] == ["red", "green", "blue"]
    predictor = probdet.Predictor.load(
        trained(detector), raw=True, options=["INPUT.MIN_SIZE_TEST", 0]
    )
    scene = Image.open(scenes["test"].with_name("test_00000.png"))
    blank = np.full((96, 96, 3), 40, np.uint8)
    for pixels in (
        np.array(scene),
        np.array(scene.resize((171, 115))),
        np.array(scene.resize((100, 150))),
        blank,
    ):
        names = [output.name for output in session.get_outputs()]
        found = dict(zip(names, session.run(None, {"image": pixels}), strict=True))
        expected = predictor(pixels)
        assert len(expected) or pixels is blank
        np.testing.assert_array_equal(found["labels"] + 1, expected.category_id)
        np.testing.assert_allclose(found["boxes"], expected.mean, atol=1e-2)
        np.testing.assert_allclose(found["probs"], expected.probs, atol=1e-4)
        np.testing.assert_allclose(found["covariances"], expected.covariance, rtol=2e-3, atol=2e-3)
        np.testing.assert_allclose(found["hardness"], expected.extras["hardness"], atol=1e-4)
