"""Object detectors that say how wrong each box may be, and the tools to check them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from probdet.data import GroundTruth, Predictions, read_ground_truth, read_predictions
    from probdet.evaluation import Report, evaluate
    from probdet.gaussian import energy_score
    from probdet.inference.predictor import Predictor

__version__ = "0.1.0"

# Imported on first use, so that evaluation never pays for torch.
_HOME = {
    "GroundTruth": "data",
    "Predictions": "data",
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
    "energy_score": "gaussian",
    "Predictor": "inference.predictor",
    "InputError": "errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'probdet' has no attribute {name!r}")
    return getattr(import_module(f"probdet.{_HOME[name]}"), name)
