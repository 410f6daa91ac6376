"""How far `detr-r50`'s confident boxes on a GPU lie from those on the CPU.

python benchmarks/gpu_agreement.py IMAGE_FOLDER
"""

import sys
from pathlib import Path

import numpy as np

import probdet
from probdet.data.images import list_images


def main(images: list[Path]) -> None:
    on_cpu = map(probdet.Predictor.load("detr-r50", device="cpu"), images)
    confident = [found[found.score > 0.5] for found in on_cpu]
    for precision in ("fp32", "fp16", "bf16"):
        predictor, gaps = probdet.Predictor.load("detr-r50", precision=precision), []
        for image, found in zip(images, confident, strict=True):
            gaps.extend(abs(found.mean[:, None] - predictor(image).mean).max(2).min(1))
        print(f"{precision}: {len(gaps)} boxes, median {np.median(gaps):.2f}, most {max(gaps):.2f}")


if __name__ == "__main__":
    main(list_images(Path(sys.argv[1]))[:6])
