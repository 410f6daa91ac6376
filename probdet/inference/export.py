"""A detector as one ONNX graph, from pixels to detections with their covariances."""

import io
import json
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from probdet import file_kinds
from probdet.errors import InputError
from probdet.files import PathLike, check_outputs, write_bytes
from probdet.inference.loading import Member
from probdet.inference.predictor import Predictor
from probdet.inference.torch_backend import TorchBackend
from probdet.modeling.passes import size_tensor

_OPSET = 17


class TensorDetector(nn.Module):
    """A detector that takes one tensor and returns several, as tracing requires."""

    def __init__(self, member: Member) -> None:
        super().__init__()
        self.model, self.bgr = member.model, member.cfg.INPUT.FORMAT == "BGR"
        self.eval()

    def columns(self, image: Tensor) -> dict[str, Tensor]:
        """Return the outputs by name, in pixels of the resized (H, W, 3) uint8 RGB `image`."""
        pixels = image.permute(2, 0, 1).float()
        images = self.model.preprocess_image([{"image": pixels.flip(0) if self.bgr else pixels}])
        size = size_tensor(images.image_sizes[0], image.device)
        candidates = self.model.candidates(self.model.encode(images), images, size[None])[0]
        detections = self.model.detections(candidates, size)
        columns = {
            "boxes": detections.mean,
            "scores": detections.score,
            "labels": detections.label,
            "probs": detections.probs,
        }
        if detections.covariance is not None:
            columns["covariances"] = detections.covariance
        return columns | detections.extras

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.columns(image).values())


def export(predictor: Predictor, path: PathLike) -> list[str]:
    """Write a detector as an ONNX graph.

    The graph's metadata holds the class names, and the size that images should be resized to.

    Args:
        predictor: a single model, loaded on the CPU with `raw=True`.
        path: the .onnx file to write.

    Returns:
        The names of the graph's outputs.
    """
    import onnx

    check_outputs([(path, file_kinds.ONNX_MODEL)])
    backend = predictor.backend
    if (
        not isinstance(backend, TorchBackend)
        or len(backend.members) > 1
        or backend.dropout_runs
        or backend.merge != "nms"
        or predictor.steps
    ):
        raise InputError("Only a single raw model can be exported; load it with raw=True.")
    member = backend.members[0]
    detector, size = TensorDetector(member), member.cfg.INPUT
    seeded = torch.Generator().manual_seed(0)
    example = torch.randint(256, (224, 288, 3), dtype=torch.uint8, generator=seeded)
    torch.onnx.register_custom_op_symbolic("aten::expm1", _expm1, _OPSET)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer warns of each shape check in Detectron2
        names, buffer = list(detector.columns(example)), io.BytesIO()
        # Detectron2's models are written for tracing; the newer exporter cannot follow them.
        torch.onnx.export(
            detector,
            (example,),
            buffer,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=names,
            dynamic_axes={
                "image": {0: "height", 1: "width"},
                **{name: {0: "detections"} for name in names},
            },
            opset_version=_OPSET,
            dynamo=False,
        )
    graph = onnx.load_from_string(buffer.getvalue())
    resize = {
        "shortest": size.MIN_SIZE_TEST,
        "longest": size.MAX_SIZE_TEST,
        "rounding": size.SIZE_ROUNDING,
        "sixteen_bit_scaling": size.SIXTEEN_BIT_SCALING,
    }
    onnx.helper.set_model_props(
        graph, {"probdet": json.dumps(predictor.metadata.to_dict()), "resize": json.dumps(resize)}
    )
    write_bytes(path, graph.SerializeToString(), file_kinds.ONNX_MODEL)
    return names


def _expm1(graph: Any, x: Any) -> Any:
    """Build expm1, which ONNX lacks, as 2t / (1 - t) with t = tanh(x / 2): as exact near 0."""
    one, two = (graph.op("Constant", value_t=torch.tensor(value)) for value in (1.0, 2.0))
    t = graph.op("Tanh", graph.op("Div", x, two))
    return graph.op("Div", graph.op("Mul", two, t), graph.op("Sub", one, t))
