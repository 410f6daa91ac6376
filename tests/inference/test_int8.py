"""Graphs with int8 convolutions against the float32 models that they were made from."""

import re
import shutil
from pathlib import Path

import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from PIL import Image

from probdet import Certificate, InputError, Predictor, file_kinds
from probdet.inference.export import export

V1 = Path(__file__).parents[1] / "released/v1"
SCENE = V1 / "scene.png"


@pytest.mark.parametrize("detector", ["retinanet", "faster_rcnn", "detr"])
def test_an_int8_graph_finds_the_same_boxes_and_cannot_saturate(detector, probdet_cli, tmp_path):
    model, path = V1 / f"{detector}.pth", tmp_path / "model.onnx"
    shutil.copy(SCENE, tmp_path)
    Image.open(SCENE).resize((150, 70)).save(tmp_path / "wide.png")
    probdet_cli("export", model, "--precision", "int8", "--images", tmp_path, "--out", path)

    assert file_kinds.kind_of(path) == file_kinds.ONNX_MODEL  # so a later export may replace it

    exact, predictor = Predictor.load(model, device="cpu")(SCENE), Predictor.load(path)
    rounded, best = predictor(SCENE), exact[:3]
    assert predictor.precision == "int8"
    assert rounded.metadata.model == f"{exact.metadata.model} precision=int8"
    gaps = abs(best.mean[:, None] - rounded.mean).max(2)
    nearest = rounded[(gaps + 100 * (best.category_id[:, None] != rounded.category_id)).argmin(1)]
    assert 1e-3 < abs(nearest.mean - best.mean).max() < 2
    np.testing.assert_allclose(nearest.score, best.score, atol=0.1)
    np.testing.assert_allclose(nearest.sigma, best.sigma, rtol=0.2)
    assert np.isfinite(predictor(np.zeros((40, 200, 3), np.uint8)).mean).all()

    # Without VNNI, two products of a uint8 activation and a weight must fit in an int16.
    tensors = map(numpy_helper.to_array, onnx.load(path).graph.initializer)
    weights = [tensor for tensor in tensors if tensor.dtype == np.int8 and tensor.ndim == 4]
    assert 2 * 255 * max(abs(weight.astype(int)).max() for weight in weights) < 2**15

    # ONNX Runtime silently runs a convolution in float32 if its integer kernel does not fit.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    nodes = onnx.load(tmp_path / "optimised.onnx").graph.node
    assert sum(node.op_type == "QLinearConv" for node in nodes) >= len(weights) >= 8
    in_float32 = [node.name for node in nodes if node.op_type in ("Conv", "FusedConv")]
    ends = "stem|cls_score|bbox_pred|objectness_logits|anchor_deltas|input_projection"
    assert [name for name in in_float32 if not re.search(ends, name)] == []


def test_int8_says_what_it_lacks(tmp_path):
    predictor, path = Predictor.load(V1 / "detr.pth", device="cpu"), tmp_path / "model.onnx"
    for arguments, message in [
        ({"precision": "int8"}, "both or neither"),
        ({"images": [SCENE]}, "both or neither"),
        ({"precision": "int8", "images": tmp_path / "missing"}, "not a folder with images"),
        ({"precision": "int8", "images": []}, "empty"),
        ({"precision": "bf16"}, "int8"),
    ]:
        with pytest.raises(InputError, match=message):
            export(predictor, path, **arguments)
    certificate = msgspec.structs.replace(
        Certificate.load(V1 / "certificate.json"), model=predictor.metadata.model
    )
    certified = Predictor(predictor.backend, predictor.metadata, [certificate])
    with pytest.raises(InputError, match="does not hold in int8"):
        export(certified, path, precision="int8", images=[SCENE])
    assert not path.exists()
    with pytest.raises(InputError, match="probdet export"):
        Predictor.load(V1 / "detr.pth", precision="int8")
