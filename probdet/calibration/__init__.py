"""From predictions to statements that hold. Works from files, without torch."""

from probdet.calibration.certification import Certificate, certify
from probdet.calibration.recalibration import Calibration
from probdet.data.stored import Stored

__all__ = ["Calibration", "Certificate", "Stored", "certify"]
