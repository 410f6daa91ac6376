"""Writing a detector, or a calibration by itself, as one ONNX graph.

PyTorch traces the network. Everything around it is traced from NumPy code: see `tracing`.
"""

from probdet.inference.export.graphs import export, export_calibration

__all__ = ["export", "export_calibration"]
