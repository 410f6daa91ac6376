"""Object detectors that say how wrong each box may be, and the tools to check them."""

from importlib import import_module
from typing import Any

__version__ = "0.1.1"

# Imported on first use, so that evaluation never pays for torch.
_HOME = {
    "GroundTruth": "structures",
    "Predictions": "structures",
    "convert": "data",
    "read_ground_truth": "data",
    "read_predictions": "data",
    "write_predictions": "data",
    "Report": "evaluation",
    "evaluate": "evaluation",
    "compare": "evaluation.comparison",
    "Calibration": "calibration",
    "Certificate": "calibration",
    "certify": "calibration",
    "energy_score": "distributions",
    "Predictor": "inference.predictor",
    "InputError": "errors",
}


def __getattr__(name: str) -> Any:
    if name in ("multiview", "retrieval"):
        return import_module(f"probdet.{name}")
    if name not in _HOME:
        raise AttributeError(f"module 'probdet' has no attribute {name!r}")
    return getattr(import_module(f"probdet.{_HOME[name]}"), name)
