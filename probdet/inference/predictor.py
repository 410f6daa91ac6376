"""A trained model, ready to be called on images."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from probdet.calibration import Calibration, Certificate, FittedTransform
from probdet.data.fingerprints import Fingerprints
from probdet.data.images import ImageLike, read_image
from probdet.devices import PRECISIONS, usable_precision
from probdet.errors import InputError, check_choice, first_few
from probdet.files import PathLike
from probdet.inference.loading import Member, identity, load_member, own_calibration, with_precision
from probdet.inference.merging import MERGES
from probdet.inference.merging.mixture import mix
from probdet.inference.outputs import to_predictions
from probdet.inference.preprocessing import network_input
from probdet.inference.speed import optimise
from probdet.modeling import Candidates, GaussianDetector
from probdet.modeling.weights.checkpoint import Checkpoint
from probdet.structures import Metadata, Predictions
from probdet.structures.columns import Id


class Prepared(NamedTuple):
    """An image, resized for each member, and whether any of them was trained on it."""

    tensors: list[Tensor]
    height: int
    width: int
    is_training_image: bool = False


class Predictor:
    """Call it on an image to get `Predictions`. Make one with `Predictor.load`."""

    def __init__(
        self,
        members: Sequence[Member],
        metadata: Metadata,
        merge: str = "nms",
        dropout_runs: int = 0,
        precision: str = "fp32",
        steps: Sequence[FittedTransform] = (),
        training_images: Fingerprints | None = None,
    ) -> None:
        """Takes over the models, which can then no longer be trained.

        `steps` are calibrations and certificates, applied in order. An image that is among
        `training_images` is listed in its predictions' `metadata.trained_on`.
        """
        self.members, self.merge, self.dropout_runs = members, merge, dropout_runs
        self.precision = usable_precision(precision, members[0].model.device)
        self.steps, self._marked_steps = steps, with_precision(steps, metadata, self.precision)
        self.training_images = training_images
        self.metadata = replace(metadata, activation=members[0].model.activation)
        self._raw_metadata = self.metadata
        for step in self._marked_steps:
            self.metadata = step.describe(self.metadata)
        self._check()
        for model, _ in members:
            optimise(model)
            for layer in _dropout_layers(model) if dropout_runs else ():
                layer.train()

    @classmethod
    def load(
        cls,
        model: PathLike | Sequence[PathLike],
        *,
        device: str | None = None,
        precision: str = "fp32",
        merge: str = "nms",
        dropout_runs: int = 0,
        options: Sequence[Any] = (),
        raw: bool = False,
        calibration: PathLike | None = None,
        certificate: PathLike | None = None,
    ) -> Self:
        """
        Args:
            model: a run folder, a checkpoint or a built-in name. Several make an ensemble.
            device: a GPU if there is one, unless given.
            precision: "fp32", "bf16" or "fp16". Boxes and covariances are float32 in any case.
                A device without instructions for it runs in "fp32", with a warning.
            merge: "nms", "bayes_od" or "bayes_od_ci".
            dropout_runs: how many runs of Monte Carlo dropout to mix.
            options: KEY VALUE pairs that override the model's config.
            raw: leave out the calibration that the model holds.
            calibration, certificate: files to apply after that.
        """
        names = [model] if isinstance(model, str | Path) else list(model)  # type: ignore[arg-type]
        checkpoints = [Checkpoint.load_trained(name) for name in names]
        if len({checkpoint.classes for checkpoint in checkpoints}) > 1:
            raise InputError(f"The ensemble {first_few(map(str, names))} differs in its classes.")
        members = [load_member(checkpoint, device, options) for checkpoint in checkpoints]
        metadata = identity(checkpoints, merge, dropout_runs, options)
        steps = [] if raw else own_calibration(checkpoints[0], metadata)
        steps += [Calibration.load(calibration)] if calibration else []
        steps += [Certificate.load(certificate)] if certificate else []
        known = Fingerprints.union([checkpoint.training_images for checkpoint in checkpoints])
        return cls(members, metadata, merge, dropout_runs, precision, steps, known)

    @classmethod
    def of(
        cls,
        model: GaussianDetector,
        cfg: CfgNode,
        metadata: Metadata,
        steps: Sequence[FittedTransform] = (),
        training_images: Fingerprints | None = None,
    ) -> Self:
        """For a model that is still being trained: works on a copy."""
        return cls(
            [Member(copy.deepcopy(model), cfg)],
            metadata,
            steps=steps,
            training_images=training_images,
        )

    def _check(self) -> None:
        check_choice("merge", self.merge, MERGES)
        if self.dropout_runs < 0 or self.dropout_runs == 1:
            raise InputError("Monte Carlo dropout needs at least 2 runs.")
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

    def __call__(self, image: ImageLike, image_id: Id | None = None) -> Predictions:
        """Detections in a file, a PIL image or an (H, W, 3) RGB array, best first."""
        name = Path(image).name if isinstance(image, str | Path) else ""
        image_id = (name or 0) if image_id is None else image_id
        return self.run(self.prepare(read_image(image)), image_id, name)

    def prepare(self, pixels: np.ndarray, original: np.ndarray | None = None) -> Prepared:
        """The part of a call that can run in another thread.

        Args:
            pixels: (H, W, 3) uint8 RGB.
            original: the image as it was read, if `pixels` is a corruption of it.
        """
        tensors = [network_input(cfg, pixels, model.device) for model, cfg in self.members]
        original, known = pixels if original is None else original, self.training_images
        is_training_image = known is not None and Fingerprints.of(original) in known
        return Prepared(tensors, pixels.shape[0], pixels.shape[1], is_training_image)

    def run(self, image: Prepared, image_id: Id, file_name: str) -> Predictions:
        size = image.height, image.width
        runs = [
            to_predictions(found.to_instances(*size), self._raw_metadata, image_id, file_name)
            for found in self.detect(image)
        ]
        found = runs[0]
        if len(runs) > 1:
            found = mix(runs)
            found = found[: self.members[0].model.detection_limit(found.score)]
        if image.is_training_image:
            found = found.with_metadata(trained_on=found.metadata.images)
        for step in self._marked_steps:
            found = step.apply(found)
        return found

    @torch.no_grad()
    def detect(self, image: Prepared) -> list[Candidates]:
        """The detections of each run of each member."""
        runs = []
        for (model, _), tensor in zip(self.members, image.tensors, strict=True):
            size = torch.tensor([image.width, image.height], device=model.device).float()
            with self._context(model.device):
                images = model.preprocess_image([{"image": tensor}])
                encoded = model.encode(images)  # shared by all dropout runs
                repeats = range(self.dropout_runs or 1)
                found = [model.candidates(encoded, images, size[None])[0] for _ in repeats]
            runs += [model.framed(MERGES[self.merge](c, model.survivors(c)), size) for c in found]
        return runs

    @contextmanager
    def _context(self, device: torch.device) -> Iterator[None]:
        dtype, seeded = PRECISIONS[self.precision], self.dropout_runs > 0
        with (
            torch.autocast(device.type, dtype, enabled=dtype is not None),
            torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=seeded),
        ):
            if seeded:  # an image's result must not depend on the images before it
                torch.manual_seed(0)
            yield


def _dropout_layers(model: GaussianDetector) -> list[nn.Dropout]:
    return [m for m in model.dropout_scope.modules() if isinstance(m, nn.Dropout) and m.p > 0]
