"""ETH-80 (Leibe and Schiele 2003) as a table of views: class/object/object-polar-azimuth.jpg."""

import csv
from pathlib import Path

import numpy as np

from probdet.data import read_predictions, write_predictions
from probdet.retrieval.extraction import with_features
from probdet.structures import Predictions


def cached(
    path: Path, source: Path, images: Path, network: str, gt: Path | None = None
) -> Predictions:
    path = path.with_name(f"{path.name}_{network.rpartition('/')[2]}.parquet")
    if not path.exists():
        write_predictions(with_features(source, images, gt, network=network), path)
    return read_predictions(path)


def eth80_views(data: Path, out: Path, network: str) -> Predictions:
    folder, table = data / "eth80", out / "eth80.csv"
    out.mkdir(parents=True, exist_ok=True)
    with table.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "label", "object_id", "polar", "azimuth"])
        for path in sorted(folder.glob("*/*/*.jpg")):
            writer.writerow([path.relative_to(folder), path.parts[-3], *path.stem.split("-")])
    return cached(out / "eth80", table, folder, network)


def folds(views: Predictions, count: int, seed: int) -> np.ndarray:
    """Each row's fold. An object's views stay together, and each class is spread evenly."""
    _, first, index = np.unique(views.extras["object_id"], return_index=True, return_inverse=True)
    shuffle = np.random.default_rng(seed).random(len(first))
    return (np.argsort(np.lexsort((shuffle, views.class_name[first].astype(str)))) % count)[index]
