"""From predictions to statements that hold. Works from files, without torch."""

from probdet.calibration.certification.certificate import Certificate
from probdet.calibration.certification.procedure import certify
from probdet.calibration.recalibration.calibration import Calibration
from probdet.data.fitted_transform import FittedTransform

__all__ = ["Calibration", "Certificate", "FittedTransform", "certify"]
