"""From a labelled dataset to a calibrated detector, its report and a few drawings, in one call."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from probdet.data.fingerprints import Fingerprints
from probdet.data.formats.splits import dataset_splits
from probdet.engine import run_folder, splits
from probdet.engine.config import load_config, read_settings
from probdet.engine.datasets import Dataset, Datasets, load_ground_truth, reading_of
from probdet.engine.preparation import checkpoint_to_resume, prepare
from probdet.engine.recipes import RECIPES, choose_recipe, fitted_settings, schedule_settings
from probdet.engine.run import Run
from probdet.engine.training_images import fingerprint_all
from probdet.errors import InputError, first_few
from probdet.evaluation import Report
from probdet.files import PathLike
from probdet.modeling.config import default_config, override
from probdet.modeling.stock import GAUSSIAN_COUNTERPARTS
from probdet.modeling.weights.loading import read_weights
from probdet.structures import GroundTruth
from probdet.structures.boxes import area
from probdet.visualization.drawing import draw_all
from probdet.visualization.html import write_html

logger = logging.getLogger(__name__)

_TEST_SHARE, _MAX_TEST_IMAGES = 0.1, 1000
_LEAST_VALIDATION_IMAGES = 20  # a smaller split is of more use for training
_DRAWINGS = 8


def run_on_dataset(
    data: PathLike,
    out: PathLike,
    images: PathLike | None,
    config_file: PathLike | None,
    options: Sequence[Any],
    resume: bool,
) -> int:
    """Do the work of `probdet.train` in each process, and return the exit status."""
    out, options = Path(out), [*options, "OUTPUT_DIR", str(out)]
    wishes = (
        load_config(config_file, options) if config_file else override(default_config(), options)
    )
    if "DATASETS.TRAIN" in options[::2]:
        raise InputError("Name the training set in `data` or in DATASETS.TRAIN, but not in both.")
    with run_folder.claimed(wishes, resume, eval_only=False, source=config_file):
        if not (resumed := checkpoint_to_resume(out, resume, eval_only=False)):
            _refuse_foreign_results(out)
        datasets, split_settings = _split(data, images, wishes, given=options[::2])
        options = [*split_settings, *options]
        if resumed:
            cfg = override(resumed.cfg.clone(), options)
        else:
            cfg = _configure(datasets["TRAIN"][0], options, config_file)
        job = Run(prepare(cfg, resume, eval_only=False, loaded=datasets), eval_only=False)
        job.train(config_file)
        if job.reports:
            _show(job.reports[0], job.datasets["TEST"][0], out)
        state = "calibrated" if job.calibration else "NOT calibrated"
        logger.info("The model in %s is finished, and is %s.", out, state)
        return job.exit_status()


def _refuse_foreign_results(out: Path) -> None:
    for path in (out / "report.html", out / "drawn"):
        if path.exists():
            raise InputError(
                f"The run would write over {path}, which is not its own. Move it, or choose "
                "another `out`."
            )


def _split(
    data: PathLike, images: PathLike | None, wishes: CfgNode, given: Sequence[str]
) -> tuple[Datasets, list[Any]]:
    """Take the dataset's own splits, and make and record those that it lacks.

    Args:
        data, images: as for `train`.
        wishes: the defaults, under the user's settings.
        given: the keys that the user has set. A dataset that they name stands.

    Returns:
        The datasets, and the KEY VALUE pairs that name them in a config.
    """
    listed = dataset_splits(data) if Path(data).exists() else {}
    training = listed.get("train", listed.get("trainval"))
    if training is None:
        listed, training = {}, Path(data)
    sources: dict[str, Any] = {"train": training, "test": listed.get("test", listed.get("val"))}
    if {"train", "val", "test"} <= listed.keys():
        sources["calibration"] = listed["val"]
    as_read = {
        name: _read(name, source, images, wishes)
        for name, source in sources.items()
        if source is not None and f"DATASETS.{name.upper()}" not in given
    }
    parts = _disjoint(as_read, "DATASETS.TEST" not in given, wishes.INPUT.SIXTEEN_BIT_SCALING)

    datasets: Datasets = {}
    settings: dict[str, list[str]] = {}
    for name, part in parts.items():
        is_as_listed = part is as_read.get(name) and not isinstance(sources[name], GroundTruth)
        out = Path(wishes.OUTPUT_DIR)
        path = sources[name] if is_as_listed else splits.record_in_turn(part, out)
        is_too_small = name == "calibration" and len(part.paths) < _LEAST_VALIDATION_IMAGES
        role = "TRAIN" if is_too_small else name.upper()
        logger.info("DATASETS.%s: %d images, in %s", role, len(part.paths), path)
        datasets.setdefault(role, []).append(part)
        settings.setdefault(f"DATASETS.{role}", []).append(str(path))
        settings.setdefault(f"DATASETS.{role}_IMAGES", []).append(str(part.folder))
    return datasets, [word for pair in settings.items() for word in pair]


def _read(name: str, source: Path | GroundTruth, images: PathLike | None, cfg: CfgNode) -> Dataset:
    if isinstance(source, GroundTruth):
        gt, folder = source, None
    else:
        gt, folder = load_ground_truth(str(source), Path(cfg.OUTPUT_DIR), **reading_of(cfg))
    if name == "train" and not (~gt.crowd & (area(gt.box) > 0)).any():
        raise InputError(f"{gt.source} has no object to train on; check `data`.")
    return Dataset.locate(name, gt, images or folder, "`images`")


def _disjoint(parts: dict[str, Dataset], needs_test: bool, scaling: str) -> dict[str, Dataset]:
    """Return the splits with a test set, and without copies of other splits' images in training."""
    parts, training = dict(parts), parts["train"]
    fingerprints = fingerprint_all(parts.values(), scaling)[0]
    others = [part for name, part in parts.items() if name != "train"]
    unseen = Fingerprints.union([fingerprints.get(path) for part in others for path in part.paths])
    if unseen is not None:
        is_copy = np.array(
            [path in fingerprints and fingerprints[path] in unseen for path in training.paths]
        )
        if is_copy.all():
            raise InputError(
                f"All images of {training.gt.source} are in the dataset's other splits too. Give "
                "the annotations of the training split alone as `data`, to have them split."
            )
        if is_copy.any():
            copies = first_few(training.gt.images.file_name[is_copy])
            logger.warning(
                "Left out %d training images that another split holds too: %s.",
                *(is_copy.sum(), copies),
            )
            training = parts["train"] = splits.part_of(training, ~is_copy, "train")
    if needs_test and "test" not in parts:
        count = min(round(_TEST_SHARE * len(training.gt.images)), _MAX_TEST_IMAGES)
        if (chosen := splits.set_aside(training, fingerprints, count)).any():
            parts["train"] = splits.part_of(training, ~chosen, "train")
            parts["test"] = splits.part_of(training, chosen, "test")
    return parts


def _configure(training: Dataset, options: list[Any], config_file: PathLike | None) -> CfgNode:
    """Return a recipe that is fitted to the data, under the user's file and KEY VALUE pairs."""
    from_file = read_settings(config_file) if config_file else {}
    if config_file and (
        "MODEL.META_ARCHITECTURE" in from_file or "MODEL.BACKBONE.NAME" in from_file
    ):
        no_other_data = ["DATASETS.CALIBRATION", "", "DATASETS.TEST", ""]
        return load_config(config_file, [*no_other_data, *options])
    options = [*(word for pair in from_file.items() for word in pair), *options]
    wishes, given = override(default_config(), options), options[::2]

    origin = read_weights(wishes.MODEL.WEIGHTS) if wishes.MODEL.WEIGHTS else None
    if "MODEL.META_ARCHITECTURE" in given:
        name = wishes.MODEL.META_ARCHITECTURE
        architecture = GAUSSIAN_COUNTERPARTS.get(name, name)
        options = [*options, "MODEL.META_ARCHITECTURE", architecture]
    elif origin is not None and origin.origin is not None:
        architecture = origin.origin.MODEL.META_ARCHITECTURE
    elif "MODEL.WEIGHTS" in given:
        is_detr = origin is not None and "query_position_embeddings.weight" in origin.state
        architecture = "GaussianDETR" if is_detr else "GaussianRetinaNet"
    else:
        architecture = ""
    recipe = RECIPES.get(architecture, RECIPES["GaussianRetinaNet"])
    if not architecture:
        recipe = comm.all_gather(choose_recipe(training, wishes.MODEL.DEVICE))[0]

    cfg = load_config(recipe, ["MODEL.DEVICE", wishes.MODEL.DEVICE])
    override(cfg, fitted_settings(cfg, training, comm.get_world_size()))
    if origin is not None and origin.origin is not None:  # a trained network keeps its shape
        cfg.MODEL = origin.origin.MODEL.clone()
        cfg.MODEL.DETR.FREEZE_ENCODER = True
        cfg.MODEL.DEVICE = wishes.MODEL.DEVICE
        if architecture != "GaussianDETR":  # its anchors suit its own image size
            cfg.INPUT = origin.origin.INPUT.clone()
    steps = wishes.SOLVER.MAX_ITER if "SOLVER.MAX_ITER" in given else cfg.SOLVER.MAX_ITER
    override(cfg, [*schedule_settings(steps), *options])
    logger.info(
        "Training %s from %s, for %d steps of %d images at %d px.",
        *(recipe, cfg.MODEL.WEIGHTS or "scratch", steps, cfg.SOLVER.IMS_PER_BATCH),
        cfg.INPUT.MIN_SIZE_TEST,
    )
    return cfg


def _show(result: tuple[Report, Path], test: Dataset, out: Path) -> None:
    """Write the HTML report of a test set, and draw its first images."""
    report, predictions = result
    write_html(report, out / "report.html", test.folder)
    draw_all(predictions, out / "drawn", test.folder, test.gt, limit=_DRAWINGS)
    logger.info("The report is in %s, and drawings are in %s.", out / "report.html", out / "drawn")
