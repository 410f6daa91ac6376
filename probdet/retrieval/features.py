"""The one way to get a feature for a box: a frozen network on its crop."""

from collections.abc import Callable, Iterator
from itertools import chain, islice

import numpy as np
import torch
from PIL import Image

from probdet.data import Predictions
from probdet.data.columns import groups
from probdet.data.images import ImageLike, read_image
from probdet.data.sources import Source
from probdet.devices import choose_device
from probdet.errors import InputError
from probdet.progress import progress
from probdet.threads import map_ahead

DEFAULT_NETWORK = "facebook/dinov2-small"

_SIDE = 112
_MARGIN = 0.1  # of the box's size, on each side
_BATCH = 64
_MEAN, _STD = torch.tensor([123.675, 116.28, 103.53]), torch.tensor([58.395, 57.12, 57.375])


class Extractor:
    """`network` is on the Hugging Face hub: `timm/...`, or a DINOv2 model or its local folder."""

    def __init__(self, network: str = DEFAULT_NETWORK, device: str | None = None) -> None:
        self.name, self.device = network, choose_device(device)
        try:
            self._run = _load(network, self.device)
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"Cannot load the feature network {network}: {error}") from None

    def __call__(self, image: ImageLike, boxes: np.ndarray | None = None) -> np.ndarray:
        """(N, C) for corner boxes (N, 4) in pixels, or (1, C) for the whole image."""
        return self._features(_crops(read_image(image), boxes))

    def add_to(self, objects: Predictions, source: Source, image: np.ndarray) -> Predictions:
        """`objects` with a `feature` column, given each one's row in `source`."""
        if not len(objects):
            raise InputError(f"{objects.source} has no boxes to describe.")
        listed = zip(source.images.file_name, groups(image, len(source)), strict=True)
        work = [(source.folder / name, rows) for name, rows in listed if len(rows)]
        crops = map_ahead(lambda job: list(_crops(read_image(job[0]), objects.mean[job[1]])), work)
        features = self._features(chain.from_iterable(progress(crops, "Features", total=len(work))))
        features = features[np.argsort(np.concatenate([rows for _, rows in work]))]
        described = objects.with_extras(feature=features)
        return described.with_metadata(
            images=source.images, applied=objects.metadata.applied | {"features": self.name}
        )

    @torch.no_grad()
    def _features(self, crops: Iterator[np.ndarray]) -> np.ndarray:
        parts = []
        while batch := list(islice(crops, _BATCH)):
            pixels = torch.from_numpy(np.stack(batch)).to(self.device)
            pixels = (pixels - _MEAN.to(self.device)) / _STD.to(self.device)
            parts.append(self._run(pixels.permute(0, 3, 1, 2)).cpu().numpy())
        return np.concatenate(parts)


def _load(network: str, device: str) -> Callable[[torch.Tensor], torch.Tensor]:
    if network.startswith("timm/"):
        import timm

        model = timm.create_model(f"hf-hub:{network}", pretrained=True, num_classes=0)
        return model.to(device).eval()
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.Dinov2Model.from_pretrained(network, use_safetensors=True).to(device)
    return lambda pixels: model(pixels).pooler_output


def _crops(pixels: np.ndarray, boxes: np.ndarray | None) -> Iterator[np.ndarray]:
    image = Image.fromarray(pixels)
    size = np.array(image.size)
    for box in [np.r_[0, 0, size]] if boxes is None else np.reshape(boxes, (-1, 4)):
        margin = _MARGIN * (box[2:] - box[:2])
        low = (box[:2] - margin).clip(0, size - 1)
        high = (box[2:] + margin).clip(low + 1, size)
        yield np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC, (*low, *high)))
