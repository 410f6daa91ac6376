"""Recording which images a run learns from, and keeping them out of its calibration."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm

from probdet.data.fingerprints import Fingerprints
from probdet.data.sources import ImageSource
from probdet.engine.datasets import Dataset
from probdet.engine.splits import FingerprintsByPath, calibration_size, part_of, set_aside
from probdet.errors import InputError, first_few
from probdet.inference.streaming import rows_of_this_process
from probdet.progress import progress
from probdet.threads import map_ahead

logger = logging.getLogger(__name__)


def hold_out(
    cfg: CfgNode,
    training_sets: list[Dataset],
    fingerprints: FingerprintsByPath,
    inherited: Fingerprints | None,
) -> tuple[list[Dataset], list[Dataset]]:
    """Take the share DATASETS.HOLD_OUT of the first training set for calibration.

    Args:
        cfg: gives the share.
        training_sets: those of DATASETS.TRAIN.
        fingerprints: those of their images.
        inherited: the training images of the checkpoint that the run starts from.

    Returns:
        The training sets that are left, and the calibration set if any image can be spared.
    """
    first, *others = training_sets
    if inherited is not None and cfg.PROBDET.FREEZE_DETECTOR:
        inherited = inherited[~inherited.head_only]
    elsewhere = [fingerprints.get(path) for dataset in others for path in dataset.paths]
    count = calibration_size(len(first.gt.images), cfg.DATASETS.HOLD_OUT)
    chosen = set_aside(first, fingerprints, count, Fingerprints.union([inherited, *elsewhere]))
    if not chosen.any():
        logger.warning(
            "%s has no image to spare that the model has not learned from, so the model will be "
            "left uncalibrated. Name other images in DATASETS.CALIBRATION.",
            first.gt.source,
        )
        return training_sets, []
    logger.info(
        "Holding out %d of the %d images of %s for calibration. DATASETS.HOLD_OUT 0 trains on all.",
        *(chosen.sum(), len(chosen), first.gt.source),
    )
    held_out = part_of(first, chosen, "held_out")
    source = f"the held-out images of {first.gt.source}"
    held_out = replace(held_out, gt=held_out.gt.replace(source=source))
    return [part_of(first, ~chosen, first.name), *others], [held_out]


def record_training_images(
    cfg: CfgNode,
    training_sets: list[Dataset],
    fingerprints: FingerprintsByPath,
    inherited: Fingerprints | None,
) -> Fingerprints | None:
    """Return the fingerprints of the training sets, and those of the starting weights' images."""
    paths = (path for dataset in training_sets for path in dataset.paths)
    this_run = Fingerprints.union([fingerprints.get(path) for path in paths])
    if this_run is not None:
        this_run.head_only[:] = cfg.PROBDET.FREEZE_DETECTOR
    return Fingerprints.union([inherited, this_run])


def refuse_training_images(cfg: CfgNode, calibration: list[Dataset], known: Fingerprints) -> None:
    """Raise if the calibration set holds one of the `known` training images.

    A frozen detector may be calibrated on the images of its Gaussian head, which is too small to
    learn them by heart.
    """
    forbidden = known[~known.head_only] if cfg.PROBDET.FREEZE_DETECTOR else known
    candidates = fingerprint_all(calibration, cfg.INPUT.SIXTEEN_BIT_SCALING)[0]
    if shared := [path.name for path, image in candidates.items() if image in forbidden]:
        raise InputError(
            f"{len(shared)} of the {len(candidates)} images of DATASETS.CALIBRATION are training "
            f"images, of DATASETS.TRAIN or of MODEL.WEIGHTS: {first_few(shared)}. A model errs "
            "less on those than on new ones, so calibrate on images that it is not trained on."
        )


def fingerprint_all(
    datasets: Iterable[Dataset], scaling: str
) -> tuple[dict[Path, Fingerprints], dict[Path, str]]:
    """Return the fingerprints of the usable images, and the problems of the others.

    The processes share the work, and each gets the whole result.
    """
    sources = [dataset.source for dataset in datasets]
    files = [(source, row) for source in sources for row in range(len(source))]
    share = [files[row] for row in rows_of_this_process(len(files))]
    quiet = comm.get_rank() > 0 or not share
    results = map_ahead(lambda file: _fingerprint(*file, scaling), share)
    results = progress(results, "Fingerprinting", total=len(share), unit="image", disable=quiet)
    gathered = [result for part in comm.all_gather(list(results)) for result in part]
    fingerprints, problems = {}, {}
    for (source, row), result in zip(files, gathered, strict=True):
        path = source.folder / source.images.file_name[row]
        if isinstance(result, str):
            problems[path] = result
        elif result is not None:
            fingerprints[path] = result
    return fingerprints, problems


def _fingerprint(source: ImageSource, row: int, scaling: str) -> Fingerprints | str | None:
    """Return the fingerprint of one image, or why it cannot be used."""
    try:
        pixels = source.read(row, scaling)
    except InputError as error:
        return str(error)
    is_blank = pixels.min() == pixels.max()  # one dropped frame is no copy of another
    return None if is_blank else Fingerprints.of(pixels)
