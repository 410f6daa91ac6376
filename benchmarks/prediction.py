"""Prediction with covariances against the deterministic peer: R50 at 800 px, the same weights.

    python benchmarks/prediction.py IMAGE_FOLDER

DETR has its published weights. RetinaNet and Faster R-CNN have a pretrained backbone under
untrained heads, scaled so that about as many boxes pass the score threshold as after training.
"""

import argparse
import copy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultPredictor
from timing import median_seconds

from probdet.data.images import list_images, read_image
from probdet.engine.config import load_config
from probdet.inference.loading import Member
from probdet.inference.predictor import Predictor
from probdet.inference.preprocessing import network_input
from probdet.modeling import GaussianDetector
from probdet.modeling.weights.loading import build_detector, read_weights
from probdet.structures import Metadata
from probdet.structures.coco_classes import COCO_CLASSES

STOCK = {"retinanet": "RetinaNet", "faster_rcnn": "GeneralizedRCNN"}
Detect = Callable[[np.ndarray], np.ndarray]  # RGB pixels -> (N, 5): corners and score, best first


def build(detector: str, example: np.ndarray, *options: object) -> Member:
    weights = [] if detector == "detr" else ["MODEL.WEIGHTS", "hf://timm/resnet50.a1_in1k"]
    cfg = load_config(f"coco/{detector}_r50_energy", [*weights, *options])
    pretrained = read_weights(cfg.MODEL.WEIGHTS)
    pretrained.configure(cfg)
    torch.manual_seed(0)
    model = build_detector(cfg, COCO_CLASSES).eval()
    pretrained.load_into(model, may_lack=("",))
    if detector != "detr":
        _spread_scores(model, cfg, example)
    return Member(model, cfg)


@torch.no_grad()
def _spread_scores(model: GaussianDetector, cfg: CfgNode, example: np.ndarray) -> None:
    name = (
        "head.cls_score" if model.activation == "sigmoid" else "roi_heads.box_predictor.cls_score"
    )
    layer, outputs = dict(model.named_modules())[name], []
    hook = layer.register_forward_hook(lambda _, __, output: outputs.append(output.std().item()))
    layer.bias.zero_()
    model([{"image": network_input(cfg, example, model.device)}])
    hook.remove()
    layer.weight /= outputs[0]
    if model.activation == "sigmoid":
        layer.bias -= 6.5
    else:
        layer.bias[-1] = 5.5


def detectron2_peer(detector: str, member: Member) -> Detect:
    cfg = member.cfg.clone()
    with tempfile.TemporaryDirectory() as folder:
        cfg.MODEL.META_ARCHITECTURE, cfg.MODEL.WEIGHTS = STOCK[detector], f"{folder}/weights.pth"
        state = {k: v for k, v in member.model.state_dict().items() if "gaussian" not in k}
        torch.save({"model": state}, cfg.MODEL.WEIGHTS)
        predictor = DefaultPredictor(cfg)

    def detect(pixels: np.ndarray) -> np.ndarray:
        found = predictor(pixels[..., ::-1])["instances"].to("cpu")
        return np.column_stack([found.pred_boxes.tensor, found.scores])

    return detect


def transformers_peer(member: Member) -> Detect:
    from transformers import DetrForObjectDetection, DetrImageProcessorPil

    processor = DetrImageProcessorPil.from_pretrained("facebook/detr-resnet-50")
    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").to(
        member.model.device
    )

    @torch.no_grad()
    def detect(pixels: np.ndarray) -> np.ndarray:
        outputs = model(**processor(images=pixels, return_tensors="pt").to(model.device))
        found = processor.post_process_object_detection(outputs, 0.0, [pixels.shape[:2]])[0]
        table = torch.column_stack([found["boxes"], found["scores"]]).cpu().numpy()
        return table[np.argsort(-table[:, 4])]

    return detect


def ours(member: Member, **options: Any) -> Detect:
    predictor = Predictor([copy.deepcopy(member)], Metadata(COCO_CLASSES), **options)

    def detect(pixels: np.ndarray) -> np.ndarray:
        found = predictor(pixels)
        return np.column_stack([found.mean, found.score])

    return detect


def compare(detector: str, images: list[np.ndarray]) -> None:
    member = build(detector, images[0])
    peer = transformers_peer(member) if detector == "detr" else detectron2_peer(detector, member)
    runners = {"peer": peer, "fp32": ours(member), "bf16": ours(member, precision="bf16")}
    jobs = {name: partial(lambda run: list(map(run, images)), run) for name, run in runners.items()}
    seconds = median_seconds(jobs, repeats=10 if torch.cuda.is_available() else 2)
    # A Gaussian's mean box is a little larger than the plain one, so compare without the head.
    member.model.gaussian_head = None
    theirs, mine = peer(images[0]), ours(member)(images[0])
    gaps = np.quantile(abs(theirs[:, None] - mine).max(2).min(1), [0.5, 0.9, 1])
    apart = "px apart: median {:.1e}, 90% within {:.1e}, all within {:.1e}".format(*gaps)
    print(f"{detector}: {len(mine)} and {len(theirs)} detections; {apart}")
    for name, value in seconds.items():
        each, ratio = 1000 * value / len(images), seconds["peer"] / value
        print(f"  {name}  {each:6.1f} ms per image  {ratio:4.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--detectors", nargs="+", default=[*STOCK, "detr"])
    args = parser.parse_args()
    images = [read_image(path) for path in list_images(args.images)[: args.count]]
    for detector in args.detectors:
        compare(detector, images)


if __name__ == "__main__":
    main()
