"""Reading and writing by file extension."""

import os
import re
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType

from probdet import file_kinds
from probdet.data.formats import coco, voc
from probdet.errors import InputError, first_few
from probdet.files import PathLike, atomic_path, check_outputs
from probdet.progress import progress
from probdet.structures import GroundTruth, Predictions
from probdet.structures.class_alignment import model_classes, with_classes

_PREDICTION_FORMATS = {".json": "coco_results", ".parquet": "parquet"}
_BOX_FILES = r"(?!.*(label|class)).*(bbox|boxes|detection).*\.csv"
_VALUES_PER_PART = 1 << 20  # about 5 MB, however long the class vectors and features are


def existing_path(path: PathLike) -> Path:
    if not Path(path).exists():
        raise InputError(f"{path} does not exist; check the path.")
    return Path(path)


def read_ground_truth(
    source: PathLike | GroundTruth, masks: bool = False, **open_images_files: PathLike | None
) -> GroundTruth:
    """Read COCO (.json), Open Images (.csv, or their folder) or VOC (a folder, .txt or .xml).

    Args:
        masks: also keep COCO's segmentations.
        open_images_files: `labels`, `class_names` or `hierarchy`, where not beside the boxes.
    """
    if isinstance(source, GroundTruth):
        return source
    path = existing_path(source)
    if path.is_dir():
        path = _box_file(path) or path
    if path.suffix.lower() in (".csv", ".tsv"):
        from probdet.data.formats import open_images  # its CSV reader is slow to import

        return open_images.read(path, **open_images_files)
    if path.is_dir() or path.suffix.lower() in (".txt", ".xml"):
        return voc.read(path)
    return coco.read(path, masks)


def _box_file(folder: Path) -> Path | None:
    found = [f for f in folder.iterdir() if re.fullmatch(_BOX_FILES, f.name.lower())]
    if len(found) > 1:
        raise InputError(f"{folder} holds {first_few(f.name for f in found)}; give one of them.")
    return found[0] if found else None


def prediction_format(path: PathLike) -> ModuleType:
    suffix = Path(path).suffix.lower()
    if suffix not in _PREDICTION_FORMATS:
        raise InputError(f"{path}: a prediction file's name must end in .json or .parquet.")
    return import_module(f"probdet.data.formats.{_PREDICTION_FORMATS[suffix]}")


def read_predictions(source: PathLike | Predictions) -> Predictions:
    """Read and check a COCO result list (.json) or a Parquet file."""
    if isinstance(source, Predictions):
        return source
    return prediction_format(existing_path(source)).read(Path(source))


def write_predictions(predictions: Predictions | Iterable[Predictions], path: PathLike) -> None:
    """Write predictions, or a stream of them with the metadata of the first."""
    if isinstance(predictions, Predictions):
        whole = predictions
        wide = (column for column in (whole.probs, *whole.extras.values()) if column is not None)
        step = max(_VALUES_PER_PART // (32 + sum(column[:1].size for column in wide)), 1)
        starts = progress(range(0, max(len(whole), 1), step), "Writing", unit="block")
        predictions = (whole[start : start + step] for start in starts)
    writer = prediction_format(path)
    with atomic_path(path, file_kinds.PREDICTIONS) as temporary:
        writer.write(predictions, temporary)


def convert(
    source: PathLike | Predictions, out: PathLike, gt: PathLike | GroundTruth | None = None
) -> Predictions:
    """Write `source` in the format of `out`. `gt` names the classes of a file that does not."""
    prediction_format(out)
    files = [f for f in (source, gt) if isinstance(f, str | os.PathLike)]
    check_outputs([(out, file_kinds.PREDICTIONS)], files)
    predictions = read_predictions(source)
    if gt is not None and predictions.metadata.classes is None:
        gt = read_ground_truth(gt)
        predictions = with_classes(predictions, model_classes(gt, predictions), gt.source)
    write_predictions(predictions, out)
    return predictions
