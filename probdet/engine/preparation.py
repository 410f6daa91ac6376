"""All that a run needs before its first step, so that mistakes show before any work is done."""

import logging
import secrets
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from probdet.data import align
from probdet.data.fingerprints import Fingerprints
from probdet.data.formats.records import empty_predictions
from probdet.engine.class_order import name_classes
from probdet.engine.class_transfer import transfer_classes
from probdet.engine.datasets import Dataset, Datasets, load_datasets
from probdet.engine.resuming import check_changes
from probdet.engine.solver import scaled_to_processes
from probdet.engine.training_images import (
    fingerprint_all,
    hold_out,
    record_training_images,
    refuse_training_images,
)
from probdet.errors import InputError
from probdet.modeling import GaussianDetector
from probdet.modeling.config import (
    DATASET_KEYS,
    annealing_period,
    as_tuple,
    check_choices,
    set_class_count,
)
from probdet.modeling.stock import refuse_unsupported_keys, use_gaussian_counterpart
from probdet.modeling.weights.checkpoint import Checkpoint, built_in_models, latest_checkpoint
from probdet.modeling.weights.files import check_torch_version, read_weight_file
from probdet.modeling.weights.loading import (
    Weights,
    build_detector,
    check_architecture,
    is_run_folder,
    read_weights,
    weights_of,
)
from probdet.structures import Classes, Metadata

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """A run that is ready for its first step.

    Attributes:
        cfg: the config, completed by the weights' conventions, the class count and the seed.
        datasets: by role, which is "TRAIN", "CALIBRATION" or "TEST".
        classes: those that the model predicts, in the order of its class vector.
        model: the detector, with `weights` loaded.
        resumed: the checkpoint that the run goes on from, if any.
        training_images: fingerprints of all that the model will have learned from.
        skipped: how many training images were left out as unusable.
    """

    cfg: CfgNode
    datasets: Datasets
    classes: Classes
    model: GaussianDetector
    weights: Weights
    resumed: Checkpoint | None
    training_images: Fingerprints | None
    skipped: int


def prepare(cfg: CfgNode, resume: bool, eval_only: bool, loaded: Datasets | None = None) -> Setup:
    """Check the config, load the datasets, and build the model with its starting weights.

    Args:
        cfg: the config as the user gave it, which is left unchanged.
        resume: start from the last checkpoint in OUTPUT_DIR, if there is one.
        eval_only: load only the test sets, and require every weight of the model.
        loaded: datasets that are in memory already, and stand for those that `cfg` names.

    Returns:
        Everything that `Run` needs.
    """
    check_torch_version()
    requested = _adapted(cfg)
    cfg, frozen = requested.clone(), cfg.PROBDET.FREEZE_DETECTOR
    _check_settings(cfg, eval_only)
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    if cfg.FLOAT32_PRECISION:
        torch.set_float32_matmul_precision(cfg.FLOAT32_PRECISION)
        torch.backends.cudnn.allow_tf32 = cfg.FLOAT32_PRECISION != "highest"
    resumed = checkpoint_to_resume(Path(cfg.OUTPUT_DIR), resume, eval_only)
    datasets = dict(loaded or {})
    for role in ("TRAIN", "CALIBRATION", "TEST"):
        if role not in datasets:
            datasets[role] = [] if eval_only and role != "TEST" else load_datasets(cfg, role)
    weights, inherited = _starting_point(cfg.MODEL.WEIGHTS, resumed)
    weights.configure(cfg)
    if weights.origin is not None and (resumed or eval_only or frozen):
        cfg.INPUT.SIXTEEN_BIT_SCALING = weights.origin.INPUT.SIXTEEN_BIT_SCALING

    # A detector that is not being trained keeps its own classes.
    classes, will_train = weights.classes, not eval_only and not frozen
    if weights.classes is None:
        labelled = (datasets["TRAIN"] or datasets["TEST"])[0]
        weights, classes = name_classes(cfg, weights, labelled, will_train)
        if eval_only and classes and not any("gaussian_head." in key for key in weights.state):
            logger.info("%s has no Gaussian head, so its plain boxes are scored.", weights.source)
            cfg.PROBDET.LOSS = "none"
    if will_train or classes is None:
        classes = _common_classes(datasets["TRAIN"] or datasets["TEST"][:1])
    if resumed and resumed.classes != classes:
        raise InputError(f"{cfg.OUTPUT_DIR} was trained on other classes than DATASETS.TRAIN has.")
    for dataset in (*datasets["CALIBRATION"], *datasets["TEST"]):
        align(dataset.gt, empty_predictions(Metadata(classes), "The model"))

    if resumed:
        cfg.SEED = resumed.cfg.SEED
        set_class_count(cfg, len(classes))
        if not eval_only:
            check_changes(cfg, requested, resumed)
    elif cfg.SEED < 0:
        cfg.SEED = comm.all_gather(secrets.randbits(31))[0]

    fingerprints, problems = fingerprint_all(datasets["TRAIN"], cfg.INPUT.SIXTEEN_BIT_SCALING)
    datasets["TRAIN"] = [_without_unusable(dataset, problems) for dataset in datasets["TRAIN"]]
    given_calibration = datasets["CALIBRATION"]
    # A checkpoint that has no record of its images may have learned from all of them.
    may_hold_out = not eval_only and (resumed is None or inherited is not None)
    if may_hold_out and cfg.DATASETS.HOLD_OUT and not given_calibration:
        datasets["TRAIN"], datasets["CALIBRATION"] = hold_out(
            cfg, datasets["TRAIN"], fingerprints, inherited
        )
    training_images = record_training_images(cfg, datasets["TRAIN"], fingerprints, inherited)
    if training_images is not None:
        refuse_training_images(cfg, given_calibration, training_images)
    if will_train and weights.classes and weights.classes.names != classes.names:
        weights = transfer_classes(cfg, weights, datasets["TRAIN"][0])

    torch.manual_seed(cfg.SEED)
    model = build_detector(cfg, classes)
    fresh = "gaussian_head." if frozen else ""
    weights.load_into(model, may_lack=() if eval_only or resumed else (fresh,))
    return Setup(cfg, datasets, classes, model, weights, resumed, training_images, len(problems))


def _adapted(cfg: CfgNode) -> CfgNode:
    """Return a copy for probdet's model and this many processes, or refuse what it asks for."""
    cfg = scaled_to_processes(cfg, comm.get_world_size())
    use_gaussian_counterpart(cfg)
    check_architecture(cfg)
    refuse_unsupported_keys(cfg)
    check_choices(cfg)
    cfg.PROBDET.ANNEAL_ITERS = annealing_period(cfg)
    cfg.OUTPUT_DIR, cfg.MODEL.WEIGHTS = str(cfg.OUTPUT_DIR), str(cfg.MODEL.WEIGHTS)
    for key in DATASET_KEYS:  # a script may have set a bare name or a `Path`
        name = key.removeprefix("DATASETS.")
        cfg.DATASETS[name] = as_tuple(cfg.DATASETS[name])
    return cfg


def _without_unusable(dataset: Dataset, problems: dict[Path, str]) -> Dataset:
    """Name and leave out the images that are missing, unreadable or not of the annotated size."""
    gt, paths = dataset.gt, dataset.paths
    unusable = [problems[path] for path in paths if path in problems]
    if not unusable:
        return dataset
    if len(unusable) == len(paths):
        raise InputError(f"None of the {len(paths)} images of {gt.source} is usable. {unusable[0]}")
    for problem in unusable:
        logger.warning("Skipped: %s", problem)
    logger.warning("Skipped %d of the %d images of %s.", len(unusable), len(paths), gt.source)
    return replace(dataset, gt=gt.on_images(np.array([path not in problems for path in paths])))


def _starting_point(source: str, resumed: Checkpoint | None) -> tuple[Weights, Fingerprints | None]:
    """Return the weights to start from, and the images that they are known to have learned from."""
    if resumed is not None:
        return weights_of(resumed), resumed.training_images
    weights = read_weights(source)
    if weights.origin is not None and is_run_folder(source):
        return weights, Checkpoint.load_trained(source).training_images
    if weights.origin is None or source in built_in_models():
        return weights, None
    return weights, Checkpoint.from_contents(read_weight_file(source), source).training_images


def _check_settings(cfg: CfgNode, eval_only: bool) -> None:
    needed, frozen = "TEST" if eval_only else "TRAIN", cfg.PROBDET.FREEZE_DETECTOR
    if not cfg.DATASETS[needed]:
        raise InputError(f"DATASETS.{needed} is empty; name a dataset.")
    if len(cfg.DATASETS.CALIBRATION) > 1:
        raise InputError("DATASETS.CALIBRATION takes one dataset.")
    if not 0 <= cfg.DATASETS.HOLD_OUT < 1:
        raise InputError("DATASETS.HOLD_OUT is a share of the images, from 0 to below 1.")
    if cfg.SOLVER.KEEP_BEST_OF < 0:
        raise InputError("SOLVER.KEEP_BEST_OF is a number of steps to compare, or 0.")
    if frozen and cfg.PROBDET.LOSS == "none":
        raise InputError("With PROBDET.LOSS none, a frozen detector has nothing to fit.")
    if min(cfg.SOLVER.MAX_ITER, cfg.SOLVER.IMS_PER_BATCH) < 1:
        raise InputError("SOLVER.MAX_ITER and SOLVER.IMS_PER_BATCH must be at least 1.")
    if not frozen and not eval_only and cfg.SOLVER.IMS_PER_BATCH % comm.get_world_size():
        raise InputError("SOLVER.IMS_PER_BATCH must be a multiple of the number of processes.")


def _common_classes(datasets: list[Dataset]) -> Classes:
    if len({dataset.gt.classes.names for dataset in datasets}) > 1:
        raise InputError("The training sets must list the same classes in the same order.")
    return datasets[0].gt.classes


def checkpoint_to_resume(folder: Path, resume: bool, eval_only: bool) -> Checkpoint | None:
    """Return the folder's last checkpoint if the run goes on from it, or refuse to replace it."""
    checkpoints = comm.all_gather(latest_checkpoint(folder))
    if checkpoints[0] and not resume and not eval_only:
        raise InputError(
            f"{folder} holds an earlier run. Go on with `resume`, or choose another OUTPUT_DIR."
        )
    if resume and any(checkpoints) and not all(checkpoints):
        raise InputError(f"Not every machine sees the checkpoints in {folder}; copy them there.")
    return Checkpoint.load(folder) if resume and checkpoints[0] else None
