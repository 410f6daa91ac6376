"""The datasets that a config names: annotation files, generated scenes or registered names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from detectron2.utils import comm

from probdet.data import read_ground_truth, scenes
from probdet.data.images import image_folder
from probdet.data.sources import ImageSource
from probdet.errors import InputError
from probdet.structures import Classes, GroundTruth, Images
from probdet.structures.boxes import area


@dataclass(frozen=True)
class Dataset:
    """Annotations, with the folder that their file names are relative to."""

    name: str
    gt: GroundTruth
    folder: Path

    @property
    def source(self) -> ImageSource:
        return ImageSource(self.gt.images, self.folder)


def load_datasets(cfg: CfgNode, role: str) -> list[Dataset]:
    """Load the datasets that the config names for one purpose.

    Args:
        cfg: the config. Images are in DATASETS.<role>_IMAGES, or else near their annotations.
        role: "TRAIN", "CALIBRATION" or "TEST".

    Returns:
        One dataset for each name in DATASETS.<role>.
    """
    names, option = cfg.DATASETS[role], f"DATASETS.{role}_IMAGES"
    folders = cfg.DATASETS[f"{role}_IMAGES"] or [None]
    if names and len(folders) not in (1, len(names)):
        raise InputError(f"{option} needs one folder, or one for each of {len(names)} datasets.")
    datasets = []
    for index, name in enumerate(names):
        gt, folder = load_ground_truth(name, Path(cfg.OUTPUT_DIR))
        folder = folders[index % len(folders)] or folder
        datasets.append(
            Dataset(Path(name).stem, gt, image_folder(gt.images, gt.source, folder, option))
        )
    return datasets


def load_ground_truth(name: str, output: Path = Path("output")) -> tuple[GroundTruth, str | None]:
    """Read the annotations of a file, a registered dataset or a split of generated scenes.

    Args:
        name: the path or the name.
        output: the folder in which scenes are generated.

    Returns:
        The annotations, and the image folder if the name implies one.
    """
    if name in scenes.SPLITS:
        return read_ground_truth(_generate_scenes(output / name)), None
    if name not in DatasetCatalog:
        if not Path(name).exists():
            raise InputError(f"The dataset {name!r} is neither a file nor a registered name.")
        return read_ground_truth(name), None
    metadata = MetadataCatalog.get(name)
    if not metadata.get("json_file") or not metadata.get("image_root"):
        return _from_dicts(name, DatasetCatalog.get(name), metadata), "."
    if not Path(metadata.json_file).exists():
        raise InputError(
            f"The dataset {name} should be in {metadata.json_file}. Set DETECTRON2_DATASETS, or "
            "give your own annotation files as DATASETS.TRAIN and DATASETS.TEST."
        )
    return read_ground_truth(metadata.json_file), metadata.image_root


def _generate_scenes(folder: Path) -> Path:
    """Write the split that `folder` is named after, and return its annotation file."""
    path = folder / "annotations.json"
    for turn in range(comm.get_world_size()):  # the processes may or may not share a disk
        if turn == comm.get_rank() and not path.exists():
            scenes.write_scenes(folder, *scenes.SPLITS[folder.name])
        comm.synchronize()
    return path


def _from_dicts(name: str, records: list[dict[str, Any]], metadata: Any) -> GroundTruth:
    if not (names := metadata.get("thing_classes")):
        raise InputError(f"The dataset {name} has no class names; set its `thing_classes`.")
    ids = metadata.get("thing_dataset_id_to_contiguous_id") or {i: i for i in range(len(names))}
    objects = [
        (i, obj) for i, record in enumerate(records) for obj in record.get("annotations", ())
    ]
    corners = [
        BoxMode.convert(list(o["bbox"]), o["bbox_mode"], BoxMode.XYXY_ABS) for _, o in objects
    ]
    box = np.array(corners, dtype=float).reshape(-1, 4)
    return GroundTruth(
        image=np.array([index for index, _ in objects], dtype=np.int64),
        label=np.array([obj["category_id"] for _, obj in objects], dtype=np.int64),
        box=box,
        area=area(box),
        crowd=np.array([obj.get("iscrowd", 0) for _, obj in objects], dtype=bool),
        images=Images.of(
            [record.get("image_id", index) for index, record in enumerate(records)],
            [str(record["file_name"]) for record in records],
            *([record.get(side, 0) for record in records] for side in ("width", "height")),
        ),
        classes=Classes(tuple(sorted(ids, key=ids.__getitem__)), tuple(names)),
        source=name,
    )
