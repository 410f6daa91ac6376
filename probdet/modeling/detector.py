"""What the three detectors share: everything after the raw class vectors and box codes.

Shapes: B images, R boxes, K classes, C channels.
"""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.structures import ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from probdet.data.predictions import Activation
from probdet.gaussian import LOSSES, covariance_of
from probdet.modeling.candidates import Candidates, CodedBoxes
from probdet.modeling.coders import Coder
from probdet.modeling.gaussian_head import GaussianHead
from probdet.modeling.logit_variance import marginal_logits
from probdet.modeling.precision import full_precision

Inputs = list[dict[str, Any]]  # Detectron2's: image, height, width and, in training, instances


class Proposed(NamedTuple):
    """One image's raw candidates; references are in pixels of the network's input."""

    label: Tensor
    score: Tensor
    probs: Tensor
    coded: CodedBoxes


class GaussianDetector(nn.Module):
    """A detector implements `encode`, `propose`, `training_losses` and `dropout_scope`."""

    activation: ClassVar[Activation]
    clips_candidates: ClassVar[bool] = False
    clips_detections: ClassVar[bool] = True

    coder: Coder
    nms_threshold: float | None
    max_detections: int
    preprocess_image: Any
    device: torch.device

    def encode(self, images: ImageList) -> Any:
        """All that comes before the first dropout layer of `dropout_scope`."""
        raise NotImplementedError

    def propose(self, encoded: Any) -> list[Proposed]:
        raise NotImplementedError

    def training_losses(self, images: ImageList, targets: list[Instances]) -> dict[str, Tensor]:
        raise NotImplementedError

    @property
    def dropout_scope(self) -> nn.Module:
        """The part whose dropout layers Monte Carlo dropout switches on."""
        raise NotImplementedError

    def add_heads(
        self, options: CfgNode, channels: tuple[int, int], slots: int, initial_sigma: float
    ) -> None:
        """Add what `options`, the config's PROBDET node, asks for. See `GaussianHead`."""
        self.options = options
        self.gaussian_head = None
        if options.LOSS != "none":
            full, head = options.COVARIANCE == "full", options.HEAD
            self.gaussian_head = GaussianHead(
                *channels, slots, self.coder.unit, initial_sigma, full, head.HIDDEN, head.DROPOUT
            )

    def forward(self, batched_inputs: Inputs) -> Any:
        images = self.preprocess_image(batched_inputs)
        if self.training:
            targets = [item["instances"].to(self.device) for item in batched_inputs]
            return self.training_losses(images, targets)
        shapes = [
            (item.get("height", height), item.get("width", width))
            for item, (height, width) in zip(batched_inputs, images.image_sizes, strict=True)
        ]
        sizes = torch.tensor(shapes, device=self.device).flip(1).float()
        found = self.candidates(self.encode(images), images, sizes)
        return [
            {"instances": self.detections(candidates, size).to_instances(*shape)}
            for candidates, size, shape in zip(found, sizes, shapes, strict=True)
        ]

    def candidates(self, encoded: Any, images: ImageList, sizes: Tensor) -> list[Candidates]:
        """`sizes` is (B, 2), the (width, height) of each original image."""
        found = []
        for index, proposed in enumerate(self.propose(encoded)):
            input_size = torch.as_tensor(images.image_sizes[index], device=sizes.device).flip(0)
            found.append(self._finish(proposed, sizes[index], sizes[index] / input_size))
        return found

    def _finish(self, proposed: Proposed, size: Tensor, scale: Tensor) -> Candidates:
        # Scaling the references takes means and covariances to the original image together.
        coded = replace(proposed.coded, reference=proposed.coded.reference * scale.repeat(2))
        found = Candidates(*proposed[:3], *self.gaussians(coded), coded, {})
        found = found[found.mean.isfinite().all(1).nonzero()[:, 0]]
        return found.clipped(size) if self.clips_candidates else found

    def gaussians(self, coded: CodedBoxes) -> tuple[Tensor, Tensor | None]:
        """The corners' mean and covariance, in the pixels of the references."""
        with full_precision(coded.code):
            if self.gaussian_head is None:
                nothing = coded.code.new_zeros(coded.code.shape[0], 4, 4)
                return self.coder.decode(coded.code, nothing, coded.reference)[0], None
            covariance = covariance_of(self.gaussian_head(coded))
            return self.coder.decode(coded.code, covariance, coded.reference)

    def detections(self, candidates: Candidates, size: Tensor) -> Candidates:
        """The survivors of NMS."""
        return self.framed(candidates[self.survivors(candidates)], size)

    def survivors(self, candidates: Candidates) -> Tensor:
        return candidates.survivors(self.nms_threshold, self.max_detections)

    def framed(self, found: Candidates, size: Tensor) -> Candidates:
        """Inside the image and not empty, where the stock detector makes them so."""
        if not self.clips_detections:
            return found
        found = found.clipped(size)
        return found[(found.mean[:, 2:] > found.mean[:, :2]).all(1).nonzero()[:, 0]]

    def with_logit_noise(self, logits: Tensor, raw_sigma: Tensor) -> Tensor:
        return marginal_logits(logits.float(), raw_sigma.float(), self.activation, self.training)

    def box_losses(
        self, ordinary: Tensor, matched: CodedBoxes, target: Tensor, weight: float | Tensor
    ) -> dict[str, Tensor]:
        """The ordinary box loss, giving way to the Gaussian one as training goes on.

        Args:
            target: (R, 4), the true boxes of `matched` in the coder's units.
            weight: what the ordinary loss's sum over boxes was multiplied by.
        """
        assert self.gaussian_head is not None
        share = annealed_share(get_event_storage().iter, self.options.ANNEAL_ITERS)
        with full_precision(target):
            loss = LOSSES[self.options.LOSS](matched.code, self.gaussian_head(matched), target)
        return {
            "loss_box_reg": (1 - share) * ordinary,
            "loss_gaussian": share * weight * loss.sum(),
        }


def annealed_share(iteration: int, period: int) -> float:
    """From 0 to 1 over `period` iterations, slowly at first."""
    return 1.0 if iteration >= period else (100 ** (iteration / period) - 1) / 99


def add_dropout(layers: nn.Module, rate: float) -> None:
    """Put dropout after each ReLU in `layers`, without renaming any parameter."""
    for name, layer in list(layers.named_children()) if rate else ():
        if isinstance(layer, nn.ReLU):
            layers.add_module(name, nn.Sequential(layer, nn.Dropout(rate)))
