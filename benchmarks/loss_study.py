"""Does the energy score give lower entropy and better scores than NLL or moment matching?

    python benchmarks/loss_study.py --data DATA --out output/study

DATA holds coco/annotations/{fit,test}.json with their images, and bccd/ in VOC's layout.
Finished runs in the output folder are reused. Prints Markdown tables.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage

import probdet
from probdet.distributions import Gaussian
from probdet.engine.config import load_config
from probdet.engine.datasets import load_datasets
from probdet.engine.head_fit import Observations, fit_head, observe
from probdet.evaluation.bootstrap import resampling
from probdet.evaluation.report import to_builtins
from probdet.evaluation.tables import estimate, table
from probdet.modeling.candidates import CodedBoxes
from probdet.modeling.weights.loading import build_detector, read_weights
from probdet.structures import Metadata
from probdet.structures.coco_classes import COCO_CLASSES

LOSSES = ("energy", "nll", "dmm")
DETECTORS = ("retinanet", "faster_rcnn")
SEEDS = 5
SCORE_THRESHOLD = 0.7
COLUMNS = ("reg_energy", "reg_nll", "reg_entropy", "coverage_90")
HEADER = ["energy px", "NLL", "entropy", "in Gaussian 90%"]


def train_on_bccd(data: Path, out: Path, detector: str, loss: str) -> None:
    splits, folder = data / "bccd/ImageSets/Main", out / f"{detector}_{loss}"
    if (folder / "minutes.txt").exists():
        return
    options = {
        "PROBDET.LOSS": loss,
        "DATASETS.TRAIN": splits / "train.txt",
        "DATASETS.TEST": [str(splits / "val.txt"), str(splits / "test.txt")],
        "OUTPUT_DIR": folder,
    }
    command = [sys.executable, "-m", "probdet", "train"]
    command += ["--config-file", f"bccd/{detector}", "--resume"]
    command += [str(word) for pair in options.items() for word in pair]
    start = time.perf_counter()
    one_core = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=one_core, check=True, stdout=subprocess.DEVNULL)
    (folder / "minutes.txt").write_text(f"{(time.perf_counter() - start) / 60:.1f}")


def bccd_table(data: Path, out: Path, split: str) -> str:
    rows = []
    for detector in DETECTORS:
        folders = {loss: out / f"{detector}_{loss}" for loss in LOSSES}
        files = {
            loss: f / "inference" / split / "predictions.parquet" for loss, f in folders.items()
        }
        # One threshold for all losses, chosen on the validation split.
        chosen = json.loads((folders[LOSSES[0]] / "inference/val/report.json").read_text())
        gt = data / f"bccd/ImageSets/Main/{split}.txt"
        metrics = probdet.compare(gt, files, score_threshold=chosen["score_threshold"]).metrics
        for loss, folder in folders.items():
            entries = (metrics[name][loss] for name in ("AP50", *COLUMNS))
            cells = (estimate(entry.get("difference", entry)) for entry in entries)
            name = f"{detector}, {loss}" + " (difference)" * (loss != LOSSES[0])
            rows.append([name, *cells, (folder / "minutes.txt").read_text()])
    return table([f"BCCD {split}", "AP50", *HEADER, "minutes"], rows, markdown=True)


def detr_config(data: Path, *options: object) -> CfgNode:
    files = data / "coco/annotations"
    datasets = ["DATASETS.TRAIN", files / "fit.json", "DATASETS.TEST", files / "test.json"]
    return load_config("coco/detr_r50_energy", [*datasets, *options])


def detr_observations(data: Path, out: Path, role: str) -> Observations:
    """The frozen detector runs once for all heads."""
    path = out / f"detr_{role.lower()}.pth"
    if not path.exists():
        cfg = detr_config(data, "PROBDET.LOSS", "none")
        model = build_detector(cfg, COCO_CLASSES)
        read_weights(cfg.MODEL.WEIGHTS).load_into(model)
        predictor = probdet.Predictor.of(model, cfg, Metadata(COCO_CLASSES))
        torch.save(
            observe(predictor, load_datasets(cfg, role), cfg.PROBDET.HEAD_FIT.MIN_SCORE)[0], path
        )
    with torch.serialization.safe_globals([Observations, CodedBoxes]):
        return torch.load(path, weights_only=True)


def head_scores(cfg: CfgNode, fit: Observations, scored: Observations) -> np.ndarray:
    """(detections, columns) for a head fitted on `fit`."""
    torch.manual_seed(cfg.SEED)
    model = build_detector(cfg, COCO_CLASSES)
    with EventStorage():
        list(fit_head(cfg, model, fit))
    with torch.no_grad():
        mean, covariance = model.gaussians(scored.coded.to(model.device))
    assert covariance is not None
    distribution = Gaussian(mean.cpu().double().numpy(), covariance.cpu().double().numpy())
    true_boxes = scored.target.double().numpy()
    energy, nll = distribution.energy_score(true_boxes), -distribution.log_prob(true_boxes)
    inside = distribution.region_level(true_boxes) <= 0.9
    return np.column_stack([energy, nll, distribution.entropy(), inside])


def detr_tables(data: Path, out: Path) -> str:
    fit, test = (detr_observations(data, out, role) for role in ("TRAIN", "TEST"))
    test, confident = test[test.score >= SCORE_THRESHOLD], fit[fit.score >= SCORE_THRESHOLD]
    held_out, tested = {}, {}
    for loss, shape in product(LOSSES, ("full", "diagonal")):
        folds, runs = np.zeros((len(confident.image), len(COLUMNS))), []
        for seed in range(SEEDS):
            cfg = detr_config(data, "PROBDET.LOSS", loss, "PROBDET.COVARIANCE", shape, "SEED", seed)
            runs.append(head_scores(cfg, fit, test))
            own = confident.image % SEEDS == seed
            folds[own] = head_scores(cfg, fit[fit.image % SEEDS != seed], confident[own])
        held_out[f"{loss}, {shape}"], tested[f"{loss}, {shape}"] = folds[None], np.array(runs)
    tables = (
        paired_table("Frozen DETR, fit (5 folds)", held_out, confident.image.numpy()),
        paired_table("Frozen DETR, test (5 seeds)", tested, test.image.numpy()),
    )
    return "\n\n".join(tables)


def paired_table(title: str, scores: dict[str, np.ndarray], image: np.ndarray) -> str:
    """From (seeds, detections, columns). Resamples images and seeds; later rows are differences."""
    images, first, rows = image.max() + 1, next(iter(scores.values())), []
    weights = np.hstack(list(resampling.resamples(images, 2000)))
    seeds = np.hstack(list(resampling.resamples(len(first), 2000, seed=1))) / len(first)
    for name, values in scores.items():
        cells = []
        for column in np.moveaxis(values if values is first else values - first, -1, 0):
            by_seed = {str(seed): (run, image) for seed, run in enumerate(column)}
            drawn = np.array([*resampling.Means(by_seed, images)(weights).values()])
            entry = resampling.interval(column.mean(), (drawn * seeds).sum(0))
            real = values is not first and entry.low * entry.high > 0
            cells.append(estimate(to_builtins({**entry._asdict(), "significant": real})))
        rows.append([name + " (difference)" * (values is not first), *cells])
    return table([title, *HEADER], rows, markdown=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", choices=["bccd", "detr"])
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.only != "bccd":
        print(detr_tables(args.data, args.out), end="\n\n")
    if args.only != "detr":
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = product(DETECTORS, LOSSES)
            list(pool.map(lambda job: train_on_bccd(args.data, args.out, *job), jobs))
        print(*(bccd_table(args.data, args.out, split) for split in ("val", "test")), sep="\n\n")


if __name__ == "__main__":
    main()
