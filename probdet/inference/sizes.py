"""The size to which a model resizes each image, for PyTorch models and for their graphs."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

if TYPE_CHECKING:
    from detectron2.config import CfgNode


class ResizeRule(NamedTuple):
    """Scale the shorter side to `shortest` pixels, unless the longer would then pass `longest`.

    Attributes:
        shortest, longest: in pixels. With a `shortest` of 0, images keep their size.
        rounding: of the longer side: "nearest" as in Detectron2, or "down" as in transformers.
    """

    shortest: int
    longest: int
    rounding: str

    @classmethod
    def of(cls, cfg: "CfgNode") -> Self:
        """Return the rule by which a model's config resizes images for prediction."""
        return cls(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST, cfg.INPUT.SIZE_ROUNDING)

    def resized(self, height: Any, width: Any) -> tuple[Any, Any]:
        """Return the new height and width, from integers or from a graph's values."""
        if not self.shortest:
            return height, width
        short, long = np.minimum(height, width), np.maximum(height, width)
        scale = np.minimum(self.shortest / short, self.longest / long)
        short = np.maximum((short * scale + 0.5).astype(np.int64), 1)
        long = (long * scale + (1e-6 if self.rounding == "down" else 0.5)).astype(np.int64)
        return np.where(height <= width, short, long), np.where(height <= width, long, short)
