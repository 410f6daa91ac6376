"""What the three detectors share: everything after the raw class vectors and box codes.

Shapes: B images, R boxes, K classes, C channels.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from probdet.data.predictions import Activation
from probdet.gaussian import covariance_of
from probdet.modeling.candidates import Candidates, CodedBoxes
from probdet.modeling.caps import Cap
from probdet.modeling.coders import Coder
from probdet.modeling.gaussian_head import GaussianHead
from probdet.modeling.hardness import HardnessHead
from probdet.modeling.head_losses import with_head_losses
from probdet.modeling.logit_variance import marginal_logits
from probdet.modeling.passes import Proposed, Trained, size_tensor
from probdet.modeling.precision import full_precision
from probdet.retrieval.loss import EmbeddingHead

Inputs = list[dict[str, Any]]  # Detectron2's: image, height, width and, in training, instances


class GaussianDetector(nn.Module):
    """A detector implements `encode`, `propose`, `training_pass` and `dropout_scope`."""

    activation: ClassVar[Activation]
    confident_score: ClassVar[float] = 0.5
    clips_candidates: ClassVar[bool] = False
    clips_detections: ClassVar[bool] = True

    coder: Coder
    nms_threshold: float | None
    detection_cap: Cap
    num_classes: int
    device: torch.device

    if TYPE_CHECKING:  # Detectron2's base classes have no types for the attributes that they add

        def __getattr__(self, name: str) -> Any: ...

    def encode(self, images: ImageList) -> Any:
        """All that comes before the first dropout layer of `dropout_scope`."""
        raise NotImplementedError

    def propose(self, encoded: Any) -> list[Proposed]:
        raise NotImplementedError

    def training_pass(self, images: ImageList, targets: list[Instances]) -> Trained:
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
        self.gaussian_head, self.hardness_head, self.embedding_head = None, None, None
        if options.HARDNESS:
            self.hardness_head = HardnessHead(sum(channels), options.HEAD.HIDDEN)
        if options.EMBEDDING.DIM:
            self.embedding_head = EmbeddingHead(
                sum(channels), options.EMBEDDING.DIM, self.num_classes
            )
        if options.LOSS != "none":
            full, head = options.COVARIANCE == "full", options.HEAD
            self.gaussian_head = GaussianHead(
                *channels, slots, self.coder.unit, initial_sigma, full, head.HIDDEN, head.DROPOUT
            )

    def forward(self, batched_inputs: Inputs) -> Any:
        images = self.preprocess_image(batched_inputs)
        if self.training:
            targets = [item["instances"].to(self.device) for item in batched_inputs]
            return with_head_losses(self, self.training_pass(images, targets), targets)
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
            input_size = size_tensor(images.image_sizes[index], sizes.device)
            found.append(self.finish(proposed, sizes[index], sizes[index] / input_size))
        return found

    def finish(self, proposed: Proposed, size: Tensor, scale: Tensor) -> Candidates:
        """In an image of `size`, (width, height), which is `scale` times the network's input."""
        # Scaling the references takes means and covariances to the original image together.
        coded = replace(proposed.coded, reference=proposed.coded.reference * scale.repeat(2))
        found = Candidates(*proposed[:3], *self.gaussians(coded), coded, self._extras(proposed))
        found = found[found.mean.isfinite().all(1).nonzero()[:, 0]]
        return found.clipped(size) if self.clips_candidates else found

    def _extras(self, proposed: Proposed) -> dict[str, Tensor]:
        features, extras = proposed.coded.features, {}
        with full_precision(features):
            if self.hardness_head is not None:
                extras["hardness"] = self.hardness_head(features, proposed.score).sigmoid()
            if self.embedding_head is not None:
                extras["embedding"] = self.embedding_head(features)
        return extras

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
        rows = candidates.survivors(self.nms_threshold)
        return rows[: self.detection_cap.limit(candidates.score[rows])]

    def detection_limit(self, scores: Tensor | np.ndarray) -> int:
        """Return how many of an image's best detections to keep, given their (R,) scores."""
        return int(
            self.detection_cap.limit(
                scores if torch.is_tensor(scores) else torch.tensor(scores.copy())
            )
        )

    @property
    def max_detections(self) -> int:
        """The number of detections beyond which only confident ones are kept."""
        return self.detection_cap.count

    def framed(self, found: Candidates, size: Tensor) -> Candidates:
        """Inside the image and not empty, where the stock detector makes them so."""
        if not self.clips_detections:
            return found
        found = found.clipped(size)
        return found[(found.mean[:, 2:] > found.mean[:, :2]).all(1).nonzero()[:, 0]]

    def with_logit_noise(self, logits: Tensor, raw_sigma: Tensor) -> Tensor:
        return marginal_logits(logits.float(), raw_sigma.float(), self.activation, self.training)

    def class_losses(self, logits: Tensor, label: Tensor) -> Tensor:
        """(R,) the ordinary class loss of matched boxes."""
        return cross_entropy(logits, label, reduction="none")


def add_dropout(layers: nn.Module, rate: float) -> None:
    """Put dropout after each ReLU in `layers`, without renaming any parameter."""
    for name, layer in list(layers.named_children()) if rate else ():
        if isinstance(layer, nn.ReLU):
            layers.add_module(name, nn.Sequential(layer, nn.Dropout(rate)))
