"""The two kinds of exported graph: a whole detector, and a calibration for another detector."""

from collections.abc import Sequence

import numpy as np
import onnx

import probdet.inference.export.numpy_functions  # noqa: F401  # tells the tracer NumPy's functions
from probdet import file_kinds
from probdet.calibration import Calibration, Certificate, FittedTransform
from probdet.errors import InputError
from probdet.files import PathLike, check_outputs, write_bytes
from probdet.inference.export.resizing import resize
from probdet.inference.export.steps import add_steps
from probdet.inference.export.tracing import Graph, GraphArray
from probdet.inference.graph_format import GraphDescription
from probdet.inference.predictor import Predictor
from probdet.inference.sizes import ResizeRule
from probdet.structures import Metadata

_ROWS = "detections"


def export(predictor: Predictor, path: PathLike) -> list[str]:
    """Write a predictor as an ONNX graph that gives what the predictor gives.

    The graph's input `image` is (H, W, 3) uint8 RGB of any size. Its outputs are in that image's
    pixels, after the predictor's calibrations and certificate.

    Args:
        predictor: a single PyTorch model, loaded on the CPU in float32.
        path: the .onnx file to write.

    Returns:
        The names of the graph's outputs.

    Example:
        >>> export(Predictor.load("detr-r50", device="cpu"), "model.onnx")  # doctest: +SKIP
    """
    from probdet.inference.export.network import add_network
    from probdet.inference.torch_backend import TorchBackend

    check_outputs([(path, file_kinds.ONNX_MODEL)])
    backend = predictor.backend
    if not isinstance(backend, TorchBackend):
        raise InputError("This model is exported already. Export the one that it was made from.")
    if len(backend.members) > 1 or backend.dropout_runs or backend.merge != "nms":
        raise InputError("Ensembles, Monte Carlo dropout and BayesOD cannot be exported.")
    member = backend.members[0]
    if member.model.device.type != "cpu" or backend.precision != "fp32":
        raise InputError("To export a model, load it with `device` cpu and `precision` fp32.")

    graph, rule = Graph(), ResizeRule.of(member.cfg)
    image = graph.input("image", np.uint8, ("height", "width", 3))
    size = image.run_time_shape()[[1, 0]]
    raw = add_network(member, resize(image, rule), size.astype(np.float32))
    outputs = add_steps(raw, size, predictor.raw_metadata, predictor.steps)
    description = GraphDescription(
        "detector", predictor.metadata, predictor.training_images, rule, backend.sixteen_bit_scaling
    )
    return _write(graph, outputs, description, path)


def export_calibration(
    calibration: Calibration, path: PathLike, certificate: Certificate | None = None
) -> list[str]:
    """Write a calibration as an ONNX graph that calibrates one image's N detections.

    The inputs are `boxes` (N, 4), corners in pixels; `scores` (N,); `labels` (N,), indices into
    `calibration.classes`; and `image_size` (2,), the width and height. A calibration that reads the
    detector's own columns also takes `raw_covariances` (N, 4, 4) or `raw_hardness` (N,).

    Args:
        path: the .onnx file to write.
        certificate: one for the calibrated detections, to apply after it.

    Returns:
        The names of the graph's outputs.

    Example:
        >>> export_calibration(Calibration.load("calibration.json"), "c.onnx")  # doctest: +SKIP
    """
    check_outputs([(path, file_kinds.ONNX_MODEL)])
    graph = Graph()
    raw = {
        "boxes": graph.input("boxes", np.float32, (_ROWS, 4)),
        "scores": graph.input("scores", np.float32, (_ROWS,)),
        "labels": graph.input("labels", np.int64, (_ROWS,)),
    }
    size = graph.input("image_size", np.int64, (2,))
    if calibration.uses_covariance:
        raw["covariances"] = graph.input("raw_covariances", np.float32, (_ROWS, 4, 4))
    if "trained" in calibration.hardness.areas:
        raw["hardness"] = graph.input("raw_hardness", np.float32, (_ROWS,))

    metadata = Metadata(calibration.classes, model=calibration.model)
    steps: Sequence[FittedTransform] = [calibration, certificate] if certificate else [calibration]
    columns = add_steps(raw, size, metadata, steps)
    outputs = {"calibrated_scores": columns.pop("scores")}
    outputs |= {
        name: column
        for name, column in columns.items()
        if name not in ("boxes", "labels", "raw_score")
    }
    for step in steps:
        metadata = step.describe(metadata)
    return _write(graph, outputs, GraphDescription("calibration", metadata), path)


def _write(
    graph: Graph, outputs: dict[str, GraphArray], description: GraphDescription, path: PathLike
) -> list[str]:
    model = graph.model(outputs, _ROWS)
    onnx.helper.set_model_props(model, description.to_entries())
    write_bytes(path, model.SerializeToString(), file_kinds.ONNX_MODEL)
    return list(outputs)
