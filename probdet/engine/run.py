"""A run: training or head fitting, checkpoints, calibration and evaluation."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import default_writers
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, get_event_storage

from probdet.calibration import Calibration
from probdet.engine import run_folder, splits
from probdet.engine.datasets import Dataset
from probdet.engine.evaluator import report_on, summary
from probdet.engine.head_fit import fit_head, observe
from probdet.engine.loader import TrainingSet, batches, report_skipped
from probdet.engine.monitoring import BestStep, TimeEstimate
from probdet.engine.preparation import Setup, prepare
from probdet.engine.trainer import Trainer
from probdet.errors import InputError
from probdet.evaluation import Report, evaluate
from probdet.files import PathLike
from probdet.inference.predictor import Predictor
from probdet.inference.streaming import predict_in_memory
from probdet.modeling import GaussianDETR
from probdet.modeling.detr.encodings import Encodings
from probdet.modeling.weights.checkpoint import Checkpoint, fingerprint
from probdet.structures import Metadata, Predictions

logger = logging.getLogger(__name__)

_LOG_PERIOD = 20
_FINAL = "model_final.pth"


def run(
    cfg: CfgNode, resume: bool = False, eval_only: bool = False, config_file: PathLike | None = None
) -> int:
    """Train or evaluate in `cfg.OUTPUT_DIR`.

    Args:
        resume: go on from the folder's last checkpoint, if it has one.
        eval_only: only evaluate on DATASETS.TEST.
        config_file: the file that `cfg` was read from, which is never written over.

    Returns:
        The exit status: 1 if images had to be skipped, else 0.
    """
    with run_folder.claimed(cfg, resume, eval_only, config_file):
        job = Run(prepare(cfg, resume, eval_only), eval_only)
        if eval_only:
            job.evaluate()
        else:
            job.train(config_file)
        return job.exit_status()


class Run:
    """The stages of one run, which share a model and an output folder.

    Args:
        prepared: the result of `prepare`.
        eval_only: keep the calibration that came with the weights, since they will not change.

    Attributes:
        reports: the latest report on each test set, with its prediction file, in the main process.
    """

    def __init__(self, prepared: Setup, eval_only: bool) -> None:
        self.cfg, self.datasets, self.model = prepared.cfg, prepared.datasets, prepared.model
        self.folder, self.resumed = Path(self.cfg.OUTPUT_DIR), prepared.resumed
        self.frozen, self.skipped = self.cfg.PROBDET.FREEZE_DETECTOR, prepared.skipped
        weights, self.training_images = prepared.weights, prepared.training_images
        self.metadata = Metadata(
            prepared.classes, fitted_on=weights.fitted_on if eval_only else None
        )
        self.calibration, self.reports = None, list[tuple[Report, Path]]()
        if eval_only and weights.calibration:
            self.calibration = Calibration.from_dict(weights.calibration, weights.source)

    def exit_status(self) -> int:
        """Return 1, with a warning, if images had to be skipped, and otherwise 0."""
        if self.skipped:
            logger.warning("%d unusable images were skipped; they are named above.", self.skipped)
        return int(self.skipped > 0)

    def record_held_out_images(self) -> None:
        """Write down which of its training images the run keeps for calibration, if any."""
        if comm.is_main_process() and not self.cfg.DATASETS.CALIBRATION and not self.resumed:
            for dataset in self.datasets["CALIBRATION"]:
                splits.record(dataset, self.folder)

    def train(self, config_file: PathLike | None = None) -> dict[str, Any]:
        """Train the detector or fit its head, calibrate it, and return its test results."""
        self.record_held_out_images()
        if comm.is_main_process():
            run_folder.write_config(self.cfg, config_file)
            run_folder.drop_unfinished_line(self.folder / "metrics.json")
        start = self.resumed.iterations if self.resumed else 0
        steps = None if self.frozen else self.cfg.SOLVER.MAX_ITER
        writers = default_writers(str(self.folder), steps) if comm.is_main_process() else []
        with EventStorage(start) as storage:
            try:
                for _ in self._fit_head() if self.frozen else self._train_detector():
                    if (storage.iter + 1) % _LOG_PERIOD == 0:
                        for writer in writers:
                            writer.write()
                    storage.step()
                self.finish()
                results = self.evaluate()
                _record_results(results)
                return results
            finally:
                with ExitStack() as stack:  # each is closed, even if another cannot be written
                    for writer in writers:
                        stack.callback(writer.close)
                        stack.callback(writer.write)

    def _fit_head(self) -> Iterator[object]:
        if self.resumed is None:
            min_score = self.cfg.PROBDET.HEAD_FIT.MIN_SCORE
            observations, skipped = observe(self._predictor(), self.datasets["TRAIN"], min_score)
            self.skipped += skipped
            logger.info("Fitting the Gaussian head on %d detections.", len(observations.target))
            yield from fit_head(self.cfg, self.model, observations)
            self.save(_FINAL, {})

    def _train_detector(self) -> Iterator[object]:
        """Yield after each step, saving and evaluating when they are due."""
        solver, trainer = self.cfg.SOLVER, Trainer(self.cfg, self.model)
        if self.resumed:
            trainer.load_state_dict(self.resumed.trainer)
            logger.info("Resuming at iteration %d.", trainer.iteration)
        examples, unreadable = TrainingSet(self.cfg, self.datasets["TRAIN"]), set[str]()
        encodings = None
        if isinstance(self.model, GaussianDETR) and self.cfg.MODEL.DETR.FREEZE_ENCODER:
            encodings = self.model.encodings = Encodings()
        best = BestStep(self.cfg, self.resumed.trainer.get("best") if self.resumed else None)
        if not self.resumed:
            self._compare_with(best, trainer.iteration)
        steps_left = solver.MAX_ITER - trainer.iteration
        estimate = TimeEstimate(steps_left, encodings, 2 * len(examples.examples))
        storage, began = get_event_storage(), time.perf_counter()
        for batch in batches(self.cfg, examples, trainer.iteration):
            storage.put_scalar("data_time", time.perf_counter() - began)
            report_skipped(batch, unreadable)
            trainer.step(batch)
            storage.put_scalar("time", time.perf_counter() - began)
            estimate.add_step(time.perf_counter() - began)
            self._compare_with(best, trainer.iteration)
            if trainer.iteration == solver.MAX_ITER:
                if best.weights:
                    best.restore(self.model)
                self.save(_FINAL, trainer.state_dict())
            else:
                if _is_due(trainer.iteration, solver.CHECKPOINT_PERIOD):
                    state = {**trainer.state_dict(), "best": best.state_dict()}
                    self.save(f"model_{trainer.iteration - 1:07}.pth", state)
                if _is_due(trainer.iteration, self.cfg.TEST.EVAL_PERIOD):
                    _record_results(self.evaluate())
            yield trainer.iteration
            began = time.perf_counter()
        self.skipped += len(unreadable)
        if isinstance(self.model, GaussianDETR):
            self.model.encodings = None  # the calibration must see what users' predictions will

    def _compare_with(self, best: BestStep, iteration: int) -> None:
        """Offer the weights to `best` with their AP on the calibration images, if that is due."""
        if iteration in best.steps and self.datasets["CALIBRATION"]:
            dataset = self.datasets["CALIBRATION"][0]
            predictions = predict_in_memory(self._predictor(), dataset.source)
            best.offer(self.model, iteration, evaluate(dataset.gt, predictions).ap["AP"] or 0.0)

    def finish(self) -> None:
        """Fit on the calibration split, and mark the final checkpoint as finished."""
        for dataset in self.datasets["CALIBRATION"]:
            # `prepare` has checked these images, and allows those of a frozen detector's head.
            predictions = self._predict(dataset).with_metadata(trained_on=None)
            try:
                self.calibration = Calibration.fit(dataset.gt, predictions)
                logger.info("Calibrated on %s:\n%s", dataset.gt.source, self.calibration)
            except InputError as error:  # the trained model is worth keeping and evaluating
                logger.warning("The model is left uncalibrated. %s", error)
        if comm.is_main_process() and (self.datasets["CALIBRATION"] or self.resumed):
            final = replace(Checkpoint.load(self.folder), cfg=self.cfg, finished=True)
            if self.calibration:
                final = replace(final, calibration=self.calibration.to_dict())
            final.save_as_latest(self.folder, _FINAL)

    def _current_metadata(self) -> Metadata:
        """Return the metadata, with the model named after its present weights."""
        name = f"{self.cfg.MODEL.META_ARCHITECTURE}@{fingerprint(self.model.state_dict())}"
        return replace(self.metadata, model=name)

    def _predictor(self) -> Predictor:
        steps = [self.calibration] if self.calibration else []
        return Predictor.of(
            self.model, self.cfg, self._current_metadata(), steps, self.training_images
        )

    def _predict(self, dataset: Dataset) -> Predictions:
        predictions = predict_in_memory(self._predictor(), dataset.source)
        self.skipped += len(dataset.source) - len(predictions.metadata.images or ())
        return predictions

    def save(self, name: str, trainer: dict[str, Any]) -> None:
        """Write the latest checkpoint, with the `trainer` state that resuming needs."""
        if comm.is_main_process():
            checkpoint = Checkpoint(
                self.model.state_dict(),
                self.cfg,
                self._current_metadata(),
                trainer=trainer,
                training_images=self.training_images,
                finished=name == _FINAL and not self.datasets["CALIBRATION"],
            )
            checkpoint.save_as_latest(self.folder, name)
            logger.info("Saved %s", self.folder / name)

    def evaluate(self) -> dict[str, Any]:
        """Predict on each test set, and keep the results under inference/."""
        results, names = {}, [dataset.name for dataset in self.datasets["TEST"]]
        self.reports = []
        for index, dataset in enumerate(self.datasets["TEST"]):
            predictions = self._predict(dataset)
            name = dataset.name if names.count(dataset.name) == 1 else f"{dataset.name}_{index}"
            if comm.is_main_process():
                folder = self.folder / "inference" / name
                report = report_on(dataset.gt, predictions, folder)
                self.reports.append((report, folder / "predictions.parquet"))
                results[name] = summary(report)
        comm.synchronize()
        return results


def _is_due(iteration: int, period: int) -> bool:
    return period > 0 and iteration % period == 0


def _record_results(results: dict[str, Any]) -> None:
    results = next(iter(results.values())) if len(results) == 1 else results
    get_event_storage().put_scalars(**flatten_results_dict(results), smoothing_hint=False)
