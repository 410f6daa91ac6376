"""Made-up inputs for `commands.py`, each written into the current folder."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv
from workload import make_workload

from probdet.data import write_predictions
from probdet.data.formats import coco
from probdet.data.scenes import write_scenes
from probdet.structures import Classes, Metadata, Predictions
from probdet.structures.boxes import to_xywh
from probdet.structures.coco_classes import COCO_CLASSES

_POSES = [(polar, azimuth) for polar in (45, 90) for azimuth in range(0, 360, 36)]


def detections(images: int, shape: str = "usual") -> None:
    """Write 100 detections for each of `images`. Only "plain" ones are a JSON list."""
    sizes: dict[str, dict] = {
        "dense": {"images": images // 10, "objects": 500, "detections": 1000},
        "one-class": {"images": images, "classes": 1},
        "1200-classes": {"images": images, "classes": 1200},
    }
    gt, predictions = make_workload(**sizes.get(shape, {"images": images}), seed=11)
    if shape == "plain":
        predictions = predictions.replace(covariance=None, probs=None, metadata=Metadata())
    if shape == "string-ids":
        as_text = np.frompyfunc("frame_{:08x}".format, 1, 1)
        gt = gt.replace(images=gt.images.replace(id=as_text(gt.images.id)))
        predictions = predictions.replace(image_id=as_text(predictions.image_id))
    coco.write(gt, "gt.json")
    write_predictions(predictions, "results.json" if shape == "plain" else "results.parquet")


def scenes(count: int) -> None:
    """All of them in gt.json, and a tenth in few.json."""
    everything = json.loads(write_scenes(Path("images"), count, seed=11).read_text())
    Path("gt.json").write_text(json.dumps(everything))
    few = max(count // 10, 5)
    annotations = [a for a in everything["annotations"] if a["image_id"] < few]
    part = {"images": everything["images"][:few], "annotations": annotations}
    Path("few.json").write_text(json.dumps(everything | part))


def open_images(boxes: int) -> None:
    rng = np.random.default_rng(11)
    names = [*COCO_CLASSES.names, *map("other {}".format, range(500))]
    x, y, w, h = to_xywh(np.sort(rng.random((boxes, 2, 2)), 1).reshape(-1, 4)).T
    columns = {
        "ImageID": [f"a{index // 4:015x}" for index in range(boxes)],
        "LabelName": rng.choice(names, boxes),
        **{k: v.round(6) for k, v in {"XMin": x, "XMax": x + w, "YMin": y, "YMax": y + h}.items()},
    }
    csv.write_csv(pa.table(columns), "bbox.csv")


def views(count: int) -> None:
    """Twenty of each object, with features of DINOv2's length."""
    rng, index = np.random.default_rng(11), np.arange(count) // len(_POSES)
    label, pose = index % 10, np.resize(np.array(_POSES, float), (count, 2))
    feature = (rng.normal(size=(10, 384))[label] + 4 * rng.normal(size=(count, 384))).astype("f4")
    objects = Predictions(
        np.arange(count),
        label,
        np.ones(count),
        np.tile([0.0, 0, 9, 9], (count, 1)),
        extras={"feature": feature, "object_id": index, "pose": pose},
        metadata=Metadata(Classes(tuple(range(10)), tuple("abcdefghij"))),
    )
    write_predictions(objects, "views.parquet")
