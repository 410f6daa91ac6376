"""The datasets that a config names: annotation files, generated scenes or registered names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.utils import comm

from probdet.data import read_ground_truth, scenes
from probdet.data.io import GROUND_TRUTH_OPTIONS
from probdet.data.sources import ImageSource
from probdet.engine.registered import read_registered
from probdet.errors import InputError
from probdet.files import PathLike
from probdet.structures import GroundTruth


@dataclass(frozen=True)
class Dataset:
    """Annotations, with the folder that their file names are relative to."""

    name: str
    gt: GroundTruth
    folder: Path

    @classmethod
    def locate(cls, name: str, gt: GroundTruth, given: PathLike | None, option: str) -> Self:
        """Find the images of `gt`; see `image_folder` for the other arguments."""
        source = ImageSource.of(gt, given, option)
        return cls(name, gt.replace(images=source.images), source.folder)

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.gt.images.file_name]

    @property
    def source(self) -> ImageSource:
        return ImageSource(self.gt.images, self.folder)


Datasets = dict[str, list[Dataset]]  # by role: "TRAIN", "CALIBRATION" or "TEST"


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
    datasets, split = [], "train" if role == "TRAIN" else None
    for index, name in enumerate(names):
        gt, folder = load_ground_truth(name, Path(cfg.OUTPUT_DIR), split=split, **reading_of(cfg))
        datasets.append(
            Dataset.locate(Path(name).stem, gt, folders[index % len(folders)] or folder, option)
        )
    return datasets


def reading_of(cfg: CfgNode) -> dict[str, Any]:
    """Return the options of `read_ground_truth` that the DATASETS keys give."""
    return {name: cfg.DATASETS[name.upper()] or None for name in GROUND_TRUTH_OPTIONS}


def load_ground_truth(
    name: str, output: Path = Path("output"), **reading: Any
) -> tuple[GroundTruth, str | None]:
    """Read the annotations of a file, a registered dataset or a split of generated scenes.

    Args:
        name: the path or the name.
        output: the folder in which scenes are generated.
        reading: options of `read_ground_truth`, for a file.

    Returns:
        The annotations, and the image folder if the name implies one.
    """
    if name in scenes.SPLITS:
        return read_ground_truth(_generate_scenes(output / name)), None
    if name in DatasetCatalog:
        return read_registered(name)
    if not Path(name).exists():
        raise InputError(
            f"The dataset {name!r} is neither a file nor a registered name. Check the path, or "
            "import the module that registers it, as `imports` does."
        )
    return read_ground_truth(name, **reading), None


def _generate_scenes(folder: Path) -> Path:
    """Write the split that `folder` is named after, and return its annotation file."""
    path = folder / "annotations.json"
    for turn in range(comm.get_world_size()):  # the processes may or may not share a disk
        if turn == comm.get_rank() and not path.exists():
            scenes.write_scenes(folder, *scenes.SPLITS[folder.name])
        comm.synchronize()
    return path
