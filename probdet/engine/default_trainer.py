"""Detectron2's `DefaultTrainer`, for scripts that bring their own hooks, mappers or evaluators."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.engine import DefaultTrainer, HookBase, hooks
from detectron2.evaluation import DatasetEvaluator
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from probdet.engine import solver, splits
from probdet.engine.datasets import load_datasets
from probdet.engine.evaluator import ProbabilisticEvaluator
from probdet.engine.loader import TrainingSet, batches, report_skipped
from probdet.engine.preparation import prepare
from probdet.engine.registered import register_subset
from probdet.engine.run import Run
from probdet.errors import InputError
from probdet.modeling.weights.checkpoint import Checkpoint, latest_checkpoint


class ProbabilisticTrainer(DefaultTrainer):
    """A `DefaultTrainer` that follows probdet's keys, and saves models that probdet can load.

    It reads data and weights, calibrates and evaluates as `probdet train` does. Subclass it as you
    would `DefaultTrainer`. With PROBDET.FREEZE_DETECTOR it only fits the Gaussian head, which
    takes no training loop and so runs no hooks.

    Args:
        cfg: a config with probdet's keys, which is left unchanged.

    Example:
        >>> trainer = ProbabilisticTrainer(load_config("demo/retinanet"))  # doctest: +SKIP
        >>> trainer.resume_or_load(resume=False)  # doctest: +SKIP
        >>> trainer.train()  # doctest: +SKIP
    """

    def __init__(self, cfg: CfgNode) -> None:
        if cfg.SOLVER.KEEP_BEST_OF:
            raise InputError("SOLVER.KEEP_BEST_OF needs `probdet train`; here, set it to 0.")
        self.job = Run(prepare(cfg, resume=True, eval_only=False), eval_only=False)
        self._may_resume, self._results = False, dict[str, Any]()
        Path(cfg.OUTPUT_DIR).mkdir(parents=True, exist_ok=True)
        self.job.record_held_out_images()
        super().__init__(self._config_without_held_out_images())
        is_wrapped = isinstance(self.model, DistributedDataParallel)
        model = self.model.module if is_wrapped else self.model
        model.load_state_dict(self.job.model.state_dict())
        self.job.model = model
        self.checkpointer.save = self._save  # the hooks, a user's too, share this checkpointer

    def _config_without_held_out_images(self) -> CfgNode:
        """Return the config, naming only what is left to train on: loaders read nothing else."""
        cfg, training_sets = self.job.cfg.clone(), self.job.datasets["TRAIN"]
        if cfg.DATASETS.CALIBRATION or not self.job.datasets["CALIBRATION"]:
            return cfg
        first, *others = cfg.DATASETS.TRAIN
        if first in DatasetCatalog:
            name = register_subset(first, training_sets[0].paths)
        else:
            rest = replace(training_sets[0], name="not_held_out")
            name = str(splits.record_in_turn(rest, self.job.folder))
        cfg.DATASETS.TRAIN = (name, *others)
        cfg.DATASETS.TRAIN_IMAGES = tuple(str(dataset.folder) for dataset in training_sets)
        return cfg

    def resume_or_load(self, resume: bool = True) -> None:
        """Allow or forbid going on from OUTPUT_DIR's checkpoint. The weights are loaded already."""
        self._may_resume = resume

    def train(self) -> dict[str, Any]:
        """Train, calibrate and evaluate, and return the results on each set of DATASETS.TEST."""
        resumed = self.job.resumed
        if resumed and not self._may_resume:
            raise InputError(
                f"{self.cfg.OUTPUT_DIR} holds an earlier run. Go on with "
                "`resume_or_load(resume=True)`, or choose another OUTPUT_DIR."
            )
        if self.job.frozen:
            return self.job.train()
        if resumed:
            self.start_iter = resumed.iterations
            self.iter = self.start_iter - 1  # Detectron2 counts on from here if no step is left
            solver.restore(
                self.cfg, self.job.model, self.optimizer, self.scheduler, resumed.trainer
            )
            if resumed.trainer["scaler"] and self.cfg.SOLVER.AMP.ENABLED:
                self._trainer.grad_scaler.load_state_dict(resumed.trainer["scaler"])
        super().train()
        return self._results

    def _save(self, name: str, **_: Any) -> None:
        scaler = getattr(self._trainer, "grad_scaler", None)
        state = {
            "iteration": min(self.iter, self.max_iter - 1),
            "optimizer": self.optimizer.state_dict(),
            "scaler": scaler.state_dict() if scaler else {},
            "loss_normalizer": [getattr(self.job.model, "loss_normalizer", None)],
        }
        self.job.save(f"{name}.pth", state)

    def build_hooks(self) -> list[HookBase | None]:
        """Return the usual hooks, with calibration before the last evaluation."""
        usual = super().build_hooks()
        place = next(i for i, hook in enumerate(usual) if isinstance(hook, hooks.EvalHook))
        usual[place : place + 1] = [
            hooks.CallbackHook(after_train=lambda _: self._calibrate()),
            hooks.EvalHook(self.cfg.TEST.EVAL_PERIOD, self._evaluate),
        ]
        return usual

    def _calibrate(self) -> None:
        if self.iter >= self.max_iter:  # the hook also runs after a failure
            self.job.finish()

    def _evaluate(self) -> dict[str, Any]:
        customised = ("test", "build_evaluator", "build_test_loader")
        subclasses = type(self).__mro__[: type(self).__mro__.index(ProbabilisticTrainer)]
        if any(name in vars(subclass) for subclass in subclasses for name in customised):
            self._results = self.test(self.cfg, self.model)
        else:
            self._results = self.job.evaluate()
        return self._results

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        """Return the optimiser of SOLVER.OPTIMIZER, which clips the gradients before each step."""
        return solver.build_clipping_optimizer(cfg, model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
        return solver.build_schedule(cfg, optimizer)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterator[list[dict[str, Any]]]:
        """Yield the batches of `probdet train`, from the iteration that OUTPUT_DIR has reached."""
        has_begun = latest_checkpoint(cfg.OUTPUT_DIR)
        start = Checkpoint.load(cfg.OUTPUT_DIR).iterations if has_begun else 0
        reported: set[str] = set()
        for batch in batches(cfg, TrainingSet(cfg, load_datasets(cfg, "TRAIN")), start):
            report_skipped(batch, reported)
            yield batch

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
        """Return probdet's evaluator, for a call of `test` on a registered dataset."""
        return ProbabilisticEvaluator(dataset_name)
