"""From checkpoints to networks, and to the name that calibrations know them by."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from detectron2.config import CfgNode

from probdet.calibration import Calibration, FittedTransform
from probdet.modeling import GaussianDetector
from probdet.modeling.config import override
from probdet.modeling.weights.checkpoint import Checkpoint
from probdet.modeling.weights.loading import build_detector, weights_of
from probdet.structures import Images, Metadata, Predictions

logger = logging.getLogger(__name__)


class Member(NamedTuple):
    model: GaussianDetector
    cfg: CfgNode


def load_member(checkpoint: Checkpoint, device: str | None, options: Sequence[Any]) -> Member:
    cfg = override(checkpoint.cfg.clone(), options)
    cfg.MODEL.DEVICE = device or cfg.MODEL.DEVICE
    model = build_detector(cfg, checkpoint.classes)
    weights_of(checkpoint).load_into(model)
    return Member(model, cfg)


def identity(
    checkpoints: list[Checkpoint], merge: str, dropout_runs: int, options: Sequence[Any]
) -> Metadata:
    """The models' metadata, under a name that tells this way of running them from any other."""
    words = ["+".join(sorted(checkpoint.metadata.model for checkpoint in checkpoints))]
    words += [] if merge == "nms" else [merge]
    words += [f"dropout={dropout_runs}"] if dropout_runs else []
    words += [f"{key}={value}" for key, value in zip(options[::2], options[1::2], strict=True)]
    metadata = replace(checkpoints[0].metadata, model=" ".join(words))
    fitted = [c.metadata.fitted_on for c in checkpoints if c.metadata.fitted_on is not None]
    return replace(metadata, fitted_on=_union(fitted)) if fitted else metadata


def _union(tables: list[Images]) -> Images:
    joined = Images.concatenate(tables)
    keys = zip(joined.id.tolist(), joined.file_name, strict=True)
    return joined[np.array(list({key: row for row, key in enumerate(keys)}.values()), int)]


def own_calibration(checkpoint: Checkpoint, metadata: Metadata) -> list[FittedTransform]:
    """The one that the checkpoint holds, if it is for the way of running that `metadata` names."""
    if checkpoint.calibration is None:
        return []
    calibration = Calibration.from_dict(checkpoint.calibration, checkpoint.source)
    if calibration.model == metadata.model:
        return [calibration]
    logger.warning("The output is not calibrated: the model's calibration is for its own settings.")
    return []


class PrecisionMark(NamedTuple):
    """A step that adds a reduced precision to the model's name, which certificates are tied to."""

    precision: str

    def describe(self, metadata: Metadata) -> Metadata:
        return replace(metadata, model=f"{metadata.model} precision={self.precision}".strip())

    def apply(self, predictions: Predictions) -> Predictions:
        return predictions.replace(metadata=self.describe(predictions.metadata))


def with_precision(
    steps: Sequence[FittedTransform], metadata: Metadata, precision: str
) -> list[FittedTransform | PrecisionMark]:
    """`steps`, with the precision marked after the calibrations that were fitted in float32.

    Those promise nothing, and so serve in any precision. A certificate holds only in its own.
    """
    if precision == "fp32":
        return list(steps)
    before = 0
    for step in steps:
        if not isinstance(step, Calibration) or step.model != metadata.model:
            break
        metadata, before = step.describe(metadata), before + 1
    return [*steps[:before], PrecisionMark(precision), *steps[before:]]
