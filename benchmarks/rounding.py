"""How far a GPU's usual rounding moves boxes, imitated on the CPU.

    python benchmarks/rounding.py IMAGE_FOLDER

By default PyTorch lets a GPU round each convolution's inputs and weights to TF32, which has ten
bits. Each line compares two ways of running one network, by the distance from each box of the
first to the nearest box of the second.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from prediction import STOCK, Detect, build, ours, peer_of
from torch.overrides import TorchFunctionMode

from probdet.data.images import list_images, read_image


class RoundedConvolutions(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.conv2d:
            args = (*map(to_tf32, args[:2]), *args[2:])
        return function(*args, **(kwargs or {}))


def to_tf32(values: torch.Tensor) -> torch.Tensor:
    """Round float32's 23 bits of mantissa to 10."""
    return ((values.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)


@contextmanager
def tf32() -> Iterator[None]:
    # Without oneDNN, probdet takes the path that it takes on a GPU.
    with patch("torch.backends.mkldnn.is_available", bool), RoundedConvolutions():
        yield


def compare(detector: str, images: list[np.ndarray]) -> None:
    member = build(detector, images[0])
    peer = peer_of(detector, member)
    member.model.gaussian_head = None  # a Gaussian's mean box is a little larger than the plain one
    probdet = ours(member)

    def run(detect: Detect, context: Any) -> list[np.ndarray]:
        with context:
            return detect(images, 1)

    exact = run(peer, nullcontext()), run(probdet, nullcontext())
    pairs = {
        "peer and probdet in float32": exact,
        "peer and probdet in TF32": (rounded_peer := run(peer, tf32()), run(probdet, tf32())),
        "peer in float32 and peer in TF32": (exact[0], rounded_peer),
    }
    print(detector)
    for name, (first, second) in pairs.items():
        gaps = [
            abs(a[:, None, :4] - b[:, :4]).max(2).min(1) for a, b in zip(first, second, strict=True)
        ]
        gap, score = np.concatenate(gaps), np.concatenate(first)[:, 4]
        print(
            f"  {name:33} median {np.median(gap):.4f} px, {(gap > 1).sum():2} of {len(gap)} over "
            f"1 px, worst {gap.max():7.3f} px at a score of {score[gap.argmax()]:.3f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--count", type=int, default=3)
    parser.add_argument("--detectors", nargs="+", default=[*STOCK, "detr"])
    args = parser.parse_args()
    images = [read_image(path) for path in list_images(args.images)[: args.count]]
    for detector in args.detectors:
        compare(detector, images)


if __name__ == "__main__":
    main()
