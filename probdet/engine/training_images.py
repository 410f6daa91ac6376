"""Recording which images a run learns from, and keeping them out of its calibration."""

from collections.abc import Iterable
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm

from probdet.data.fingerprints import Fingerprints
from probdet.data.sources import ImageSource
from probdet.engine.datasets import Dataset
from probdet.errors import InputError, first_few
from probdet.inference.streaming import rows_of_this_process
from probdet.progress import progress
from probdet.threads import map_ahead


def record_training_images(
    cfg: CfgNode, datasets: dict[str, list[Dataset]], inherited: Fingerprints | None
) -> tuple[Fingerprints | None, dict[Path, str]]:
    """Fingerprint the training sets, and add the images that the starting weights learned from.

    Args:
        datasets: by role, "TRAIN" and "CALIBRATION".
        inherited: the training images of the checkpoint that the run starts from.

    Returns:
        The fingerprints, and why each training image that cannot be used cannot.

    Raises:
        InputError: if the calibration set holds one of them. A frozen detector may be calibrated
            on the images of its Gaussian head, which is too small to learn them by heart.
    """
    frozen, scaling = cfg.PROBDET.FREEZE_DETECTOR, cfg.INPUT.SIXTEEN_BIT_SCALING
    fingerprints, problems = _fingerprint_all(datasets["TRAIN"], scaling)
    this_run = Fingerprints.union(list(fingerprints.values()))
    if this_run is not None:
        this_run.head_only[:] = frozen
    if (known := Fingerprints.union([inherited, this_run])) is None:
        return None, problems
    forbidden = known[~known.head_only] if frozen else known
    candidates = _fingerprint_all(datasets["CALIBRATION"], scaling)[0]
    if shared := [path.name for path, image in candidates.items() if image in forbidden]:
        raise InputError(
            f"{len(shared)} of the {len(candidates)} images of DATASETS.CALIBRATION are training "
            f"images, of DATASETS.TRAIN or of MODEL.WEIGHTS: {first_few(shared)}. A model errs "
            "less on those than on new ones, so calibrate on images that it is not trained on."
        )
    return known, problems


def _fingerprint_all(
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
