"""Recording which images a run learns from, and keeping them out of its calibration."""

from collections.abc import Iterable
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm

from probdet.data.fingerprints import Fingerprints
from probdet.data.images import read_image
from probdet.engine.datasets import Dataset
from probdet.errors import InputError, first_few
from probdet.inference.streaming import rows_of_this_process
from probdet.progress import progress
from probdet.threads import map_ahead


def record_training_images(
    cfg: CfgNode, datasets: dict[str, list[Dataset]], inherited: Fingerprints | None
) -> Fingerprints | None:
    """Fingerprint the training sets, and add the images that the starting weights learned from.

    Args:
        datasets: by role, "TRAIN" and "CALIBRATION".
        inherited: the training images of the checkpoint that the run starts from.

    Raises:
        InputError: if the calibration set holds one of them. A frozen detector may be calibrated
            on the images of its Gaussian head, which is too small to learn them by heart.
    """
    frozen = cfg.PROBDET.FREEZE_DETECTOR
    this_run = Fingerprints.union(list(_fingerprint_all(datasets["TRAIN"]).values()))
    if this_run is not None:
        this_run.head_only[:] = frozen
    if (known := Fingerprints.union([inherited, this_run])) is None:
        return None
    forbidden = known[~known.head_only] if frozen else known
    candidates = _fingerprint_all(datasets["CALIBRATION"])
    if shared := [path.name for path, image in candidates.items() if image in forbidden]:
        raise InputError(
            f"{len(shared)} of the {len(candidates)} images of DATASETS.CALIBRATION are training "
            f"images, of DATASETS.TRAIN or of MODEL.WEIGHTS: {first_few(shared)}. A model errs "
            "less on those than on new ones, so calibrate on images that it is not trained on."
        )
    return known


def _fingerprint_all(datasets: Iterable[Dataset]) -> dict[Path, Fingerprints]:
    """Fingerprint every readable image. The processes share the work, and each gets it all."""
    paths = [dataset.folder / name for dataset in datasets for name in dataset.gt.images.file_name]
    local_paths = [paths[row] for row in rows_of_this_process(len(paths))]
    results = map_ahead(_fingerprint, local_paths)
    quiet = comm.get_rank() > 0 or not local_paths
    share = list(
        progress(results, "Fingerprinting", total=len(local_paths), unit="image", disable=quiet)
    )
    images = [image for part in comm.all_gather(share) for image in part]
    return {path: image for path, image in zip(paths, images, strict=True) if image is not None}


def _fingerprint(path: Path) -> Fingerprints | None:
    try:
        pixels = read_image(path)
    except InputError:  # named and skipped when its turn comes
        return None
    is_blank = pixels.min() == pixels.max()  # one dropped frame is no copy of another
    return None if is_blank else Fingerprints.of(pixels)
