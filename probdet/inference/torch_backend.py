"""The PyTorch back end: one detector, an ensemble or Monte Carlo dropout, on one image."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from detectron2.layers import ROIAlign
from detectron2.modeling import GeneralizedRCNN
from torch import Tensor, nn

from probdet.devices import PRECISIONS, usable_precision
from probdet.errors import InputError, check_choice
from probdet.inference.loading import Member
from probdet.inference.merging import MERGES
from probdet.inference.merging.mixture import mix
from probdet.inference.outputs import to_predictions
from probdet.inference.preprocessing import network_input
from probdet.inference.roi_align import GatheringROIAlign
from probdet.modeling import Candidates, GaussianDetector
from probdet.modeling.fusion import fuse_layers
from probdet.structures import Metadata, Predictions
from probdet.structures.columns import Id


class TorchBackend:
    """Runs PyTorch detectors for a `Predictor`. They can no longer be trained or saved afterwards.

    Args:
        members: one detector, or those of an ensemble.
        merge: a name in `MERGES`.
        dropout_runs: how many runs of Monte Carlo dropout to mix, or 0 for no dropout.
        precision: a name in `PRECISIONS`.
    """

    def __init__(
        self,
        members: Sequence[Member],
        merge: str = "nms",
        dropout_runs: int = 0,
        precision: str = "fp32",
    ) -> None:
        self.members, self.merge, self.dropout_runs = members, merge, dropout_runs
        self.precision = usable_precision(precision, members[0].model.device)
        self.activation = members[0].model.activation
        self.sixteen_bit_scaling = members[0].cfg.INPUT.SIXTEEN_BIT_SCALING
        self._check_settings()
        for model, _ in members:
            _optimise(model)
            if dropout_runs:
                for layer in _dropout_layers(model):
                    layer.train()

    def _check_settings(self) -> None:
        check_choice("merge", self.merge, MERGES)
        if self.dropout_runs < 0 or self.dropout_runs == 1:
            raise InputError("Monte Carlo dropout needs at least 2 runs; raise `dropout_runs`.")
        models = [member.model for member in self.members]
        if len({(model.activation, model.gaussian_head is None) for model in models}) > 1:
            raise InputError(
                "An ensemble's members must all have softmax or all have sigmoid class vectors, "
                "and all or none a Gaussian head: otherwise their outputs cannot be averaged."
            )
        for model in models:
            if self.merge != "nms" and model.nms_threshold is None:
                raise InputError("BayesOD fuses what NMS discards, and DETR discards nothing.")
            if self.merge != "nms" and model.gaussian_head is None:
                raise InputError("BayesOD needs covariances, but this model's loss is `none`.")
            if self.dropout_runs and not _dropout_layers(model):
                raise InputError("This model has no dropout; train it with PROBDET.DROPOUT 0.1.")

    def prepare(self, pixels: np.ndarray) -> list[Tensor]:
        """Return a (3, H', W') input for each member, from (H, W, 3) uint8 RGB `pixels`."""
        return [network_input(cfg, pixels, model.device) for model, cfg in self.members]

    def predict(
        self,
        inputs: list[Tensor],
        size: tuple[int, int],
        metadata: Metadata,
        image_id: Id,
        file_name: str,
    ) -> Predictions:
        """Return one image's raw detections, with all runs mixed. See `Backend.predict`."""
        width, height = size
        runs = [
            to_predictions(detections.to_instances(height, width), metadata, image_id, file_name)
            for detections in self.detect(inputs, size)
        ]
        if len(runs) == 1:
            return runs[0]
        mixed = mix(runs)
        return mixed[: self.members[0].model.detection_limit(mixed.score)]

    @torch.no_grad()
    def detect(self, inputs: list[Tensor], size: tuple[int, int]) -> list[Candidates]:
        """Return the detections of each run of each member, in an image of (width, height)."""
        runs = []
        for (model, _), pixels in zip(self.members, inputs, strict=True):
            image_size = torch.tensor(size, device=model.device).float()
            with self._precision_and_seed(model.device):
                images = model.preprocess_image([{"image": pixels}])
                encoded = model.encode(images)  # shared by all dropout runs
                passes = [
                    model.candidates(encoded, images, image_size[None])[0]
                    for _ in range(self.dropout_runs or 1)
                ]
            for candidates in passes:
                merged = MERGES[self.merge](candidates, model.survivors(candidates))
                runs.append(model.framed(merged, image_size))
        return runs

    @contextmanager
    def _precision_and_seed(self, device: torch.device) -> Iterator[None]:
        dtype, seeded = PRECISIONS[self.precision], self.dropout_runs > 0
        with (
            torch.autocast(device.type, dtype, enabled=dtype is not None),
            torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=seeded),
        ):
            if seeded:  # an image's result must not depend on the images before it
                torch.manual_seed(0)
            yield


def _dropout_layers(model: GaussianDetector) -> list[nn.Dropout]:
    layers = model.dropout_scope.modules()
    return [layer for layer in layers if isinstance(layer, nn.Dropout) and layer.p > 0]


def _optimise(model: nn.Module) -> None:
    """Make `model` faster in place, and leave its results as they were."""
    fuse_layers(model)
    if isinstance(model, GeneralizedRCNN):
        poolers = model.roi_heads.box_pooler.level_poolers
        for level, pooler in enumerate(poolers):
            if isinstance(pooler, ROIAlign) and pooler.aligned:
                poolers[level] = GatheringROIAlign(pooler)
