"""From the units in which a detector predicts boxes to corners in pixels."""

from typing import Protocol

from torch import Tensor

from probdet.distributions.moments import deltas_to_corners, scale_covariance


class Coder(Protocol):
    """Turns a Gaussian over a detector's box code into a Gaussian over corners."""

    unit: tuple[float, ...]  # the code of a shift by the reference's whole size

    def decode(self, code: Tensor, covariance: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        """Decode R boxes.

        Args:
            code: (R, 4) the predicted codes.
            covariance: (R, 4, 4) their covariance.
            reference: (R, 4) corners of the boxes that the codes refer to.

        Returns:
            The corners' mean (R, 4) and covariance (R, 4, 4), in the pixels of the references.
        """


class DeltaCoder:
    """Decodes weighted (dx, dy, dw, dh) against an anchor or a proposal."""

    def __init__(self, weights: tuple[float, ...]) -> None:
        self.unit = tuple(weights)

    def decode(self, code: Tensor, covariance: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        unit = code.new_tensor(self.unit)
        return deltas_to_corners(code / unit, scale_covariance(covariance, 1 / unit), reference)


class RelativeCoder:
    """Decodes corners in fractions of the image, whose frame (0, 0, W, H) is the reference."""

    unit: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)

    def decode(self, code: Tensor, covariance: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        size = reference[:, [2, 3, 2, 3]]
        return code * size, scale_covariance(covariance, size)
