"""Prediction with covariances against the deterministic peer: R50 at 800 px, the same weights.

    python benchmarks/prediction.py IMAGE_FOLDER

It times the whole call, from pixels to calibrated boxes, once on each photo. The contestants take
turns on each photo, so none has met it before and drift in the machine hits all alike.

DETR has its published weights. RetinaNet and Faster R-CNN have a pretrained backbone under
untrained heads, scaled so that about as many boxes pass the score threshold as after training.
All three get the calibration of detr-r50, which takes as long as their own would.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultPredictor

from probdet.data.images import list_images, read_image
from probdet.engine.config import load_config
from probdet.inference.export import export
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
    layer.bias.fill_(-100.0 if model.activation == "sigmoid" else 0.0)  # so that few boxes pass
    model([{"image": network_input(cfg, example, model.device)}])
    hook.remove()
    layer.weight /= outputs[0]
    if model.activation == "sigmoid":
        layer.bias.fill_(-6.5)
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
    return _detect_with(Predictor([copy.deepcopy(member)], Metadata(COCO_CLASSES), **options))


def _detect_with(predictor: Predictor) -> Detect:
    def detect(pixels: np.ndarray) -> np.ndarray:
        detections = predictor(pixels)
        return np.column_stack([detections.mean, detections.score])

    return detect


def calibrated(member: Member, examples: list[np.ndarray]) -> dict[str, Detect]:
    """Return probdet's whole call in each precision that the device has."""
    [calibration] = Predictor.load("detr-r50", device="cpu").steps
    metadata = Metadata(COCO_CLASSES, model=calibration.model)
    predictors: dict[str, Predictor] = {}
    for precision in ("fp32", "bf16"):
        predictor = Predictor([copy.deepcopy(member)], metadata, [calibration], precision=precision)
        if predictor.precision == precision:
            predictors[precision] = predictor
    if member.model.device.type == "cpu":
        with tempfile.TemporaryDirectory() as folder:
            export(predictors["fp32"], f"{folder}/model.onnx", precision="int8", images=examples)
            predictors["int8"] = Predictor.load(f"{folder}/model.onnx")
    return {precision: _detect_with(predictor) for precision, predictor in predictors.items()}


def mean_seconds(runners: dict[str, Detect], images: list[np.ndarray]) -> dict[str, float]:
    """Return each runner's time per image. The first image only warms it up."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for pixels in images:
        for name, detect in runners.items():
            start = time.perf_counter()
            detect(pixels)  # its result is on the host, so a GPU has finished
            times[name].append(time.perf_counter() - start)
    return {name: float(np.mean(seconds[1:])) for name, seconds in times.items()}


def compare(detector: str, images: list[np.ndarray]) -> None:
    member = build(detector, images[0])
    peer = transformers_peer(member) if detector == "detr" else detectron2_peer(detector, member)
    seconds = mean_seconds({"peer": peer, **calibrated(member, images[:1])}, images)
    # A Gaussian's mean box is a little larger than the plain one, so compare without the head.
    member.model.gaussian_head = None
    theirs, mine = peer(images[0]), ours(member)(images[0])
    gaps = np.quantile(abs(theirs[:, None] - mine).max(2).min(1), [0.5, 0.9, 1])
    apart = "px apart: median {:.1e}, 90% within {:.1e}, all within {:.1e}".format(*gaps)
    print(f"{detector}: {len(mine)} and {len(theirs)} detections; {apart}")
    for name, value in seconds.items():
        each, ratio = 1000 * value, seconds["peer"] / value
        print(f"  {name}  {each:6.1f} ms per image  {ratio:4.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--count", type=int, default=8, help="how many photos are timed")
    parser.add_argument("--detectors", nargs="+", default=[*STOCK, "detr"])
    args = parser.parse_args()
    images = [read_image(path) for path in list_images(args.images)[: args.count + 1]]
    sizes = {pixels.shape for pixels in images[1:]}
    print(f"{len(images) - 1} photos of {len(sizes)} sizes, {torch.get_num_threads()} threads")
    for detector in args.detectors:
        compare(detector, images)


if __name__ == "__main__":
    main()
