"""The trainer behind `aerodet train` and `tools/train_net.py`."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase, TrainerBase, hooks
from detectron2.utils import comm
from detectron2.utils.events import (
    CommonMetricPrinter,
    EventStorage,
    JSONWriter,
    TensorboardXWriter,
)

from aerodet.compiling import compiled
from aerodet.config import fraction
from aerodet.data.catalog import Record
from aerodet.data.cutting import Tile
from aerodet.data.loader import (
    WARP_CONTEXT,
    training_batches,
    training_range,
    training_resolution,
    training_tiles,
)
from aerodet.data.mapper import TileMapper
from aerodet.engine import solver
from aerodet.engine.average import WeightAverage
from aerodet.engine.devices import build_model, compiler_for, model_from_file
from aerodet.engine.interrupt import SaveOnInterrupt
from aerodet.engine.model_file import ModelFile, save_model
from aerodet.engine.run_folder import RunFolder
from aerodet.engine.stepping import Stepper
from aerodet.engine.testing import build_evaluator, run_evaluator
from aerodet.engine.torch_backend import build_predictor
from aerodet.errors import AerodetError
from aerodet.evaluation.evaluator import SceneEvaluator
from aerodet.evaluation.report import Report
from aerodet.progress import Progress, quietly

logger = logging.getLogger(__name__)

_LOG_PERIOD, _TIMED_STEPS = 20, 12


def _is_not_a_user_error(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], AerodetError))


# Detectron2's loop logs the traceback of every exception; a user's mistake needs none.
logging.getLogger(TrainerBase.__module__).addFilter(_is_not_a_user_error)


class Trainer(TrainerBase):
    """Trains the config's model on DATASETS.TRAIN, saves it and scores it on DATASETS.TEST.

    All that can be checked is checked when it is built, before anything is written. Extend it as
    Detectron2's `DefaultTrainer`: override a `build_` method, or register more hooks.

    Args:
        resume: continue from the checkpoint in OUTPUT_DIR, if there is one.
        overwrite: replace a run that OUTPUT_DIR already holds.
    """

    def __init__(
        self,
        cfg: CfgNode,
        *,
        resume: bool = False,
        overwrite: bool = False,
        progress: Progress = quietly,
    ) -> None:
        super().__init__()
        self.cfg = cfg = cfg.clone()
        self.folder, self.progress = RunFolder(Path(cfg.OUTPUT_DIR)), progress
        self._start = partial(self.folder.starting_point, resume=resume, overwrite=overwrite)
        checkpoint = self._start()
        # What a subclass or a hook must remember across a stop, as JSON values.
        self.state: dict[str, Any] = checkpoint.state if checkpoint else {}
        self.tiles, self.classes = training_tiles(cfg)

        cfg.defrost()
        cfg.MODEL.NUM_CLASSES = len(self.classes)
        cfg.INPUT.RESOLUTION = cfg.INPUT.RESOLUTION or training_resolution(cfg)
        if not cfg.INPUT.VALUE_RANGE:
            stored = checkpoint and checkpoint.config.get("INPUT.VALUE_RANGE", ())
            cfg.INPUT.VALUE_RANGE = training_range(cfg) if stored is None else tuple(stored)
        solver.size_schedule(cfg, len(self.tiles) * (WARP_CONTEXT**2 if cfg.INPUT.WARP else 1))
        if cfg.SEED < 0:
            cfg.SEED = checkpoint.config["SEED"] if checkpoint else int(comm.shared_random_seed())
        if checkpoint:
            self.folder.check_same_run(checkpoint, cfg, self.classes, len(self.tiles))
        fraction("INPUT.MOSAIC", cfg.INPUT.MOSAIC)
        cfg.freeze()

        torch.manual_seed(cfg.SEED)
        self.model = self._build_model(checkpoint)
        self.optimizer = self.build_optimizer(cfg, self.model)
        share = fraction("SOLVER.AVERAGE_OVER", cfg.SOLVER.AVERAGE_OVER)
        self.average = WeightAverage(self.model, share) if share > 0 else None
        self.result = self.average.model if self.average else self.model
        self.stepper = Stepper(cfg, self.model, self.optimizer)
        self.max_iter = cfg.SOLVER.MAX_ITER
        if checkpoint and checkpoint.training:
            solver.load_optimizer_state(self.optimizer, self.model, checkpoint.tensors("optimizer"))
            self.start_iter = checkpoint.training["steps"]
            if self.average:
                self.average.model.load_state_dict(checkpoint.tensors("average"))
            if scale := checkpoint.training.get("scaler"):
                self.stepper.scaler.load_state_dict(scale)
        self.scheduler = solver.build_scheduler(cfg, self.optimizer, self.start_iter)
        self._mapper = self.build_mapper(cfg, self.classes)
        self._batches = training_batches(cfg, self.tiles, self._mapper, self.start_iter)
        left = (self.max_iter - self.start_iter) * cfg.SOLVER.IMS_PER_BATCH
        self._compiler = compiler_for(cfg, left / comm.get_world_size())
        self._steps_done, self._interrupt = self.start_iter, SaveOnInterrupt(self._save_to_stop)

        self.predictor = build_predictor(cfg, self.result, self.classes)
        self.evaluators = self._build_evaluators()

    @classmethod
    def build_mapper(cls, cfg: CfgNode, classes: list[str]) -> Callable[[Tile], Record]:
        return TileMapper(cfg, classes=classes)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: torch.nn.Module) -> torch.optim.Optimizer:
        return solver.build_optimizer(cfg, model)

    def build_hooks(self) -> list[HookBase]:
        """Return the hooks in order. The model is saved before it is scored."""
        saving = hooks.CallbackHook(
            before_train=lambda _: self._score_if_stopped_while_scoring(),
            after_step=lambda _: self._save(),
        )
        # Detectron2's hook would also score a run whose last step failed.
        scoring = hooks.EvalHook(
            self.cfg.TEST.EVAL_PERIOD,
            lambda: self._score() if self.iter != self.max_iter - 1 else {},
        )
        chosen = [hooks.IterationTimer(), hooks.LRScheduler(), saving]
        chosen += [self._interrupt, scoring]
        if comm.is_main_process():
            writers = [
                CommonMetricPrinter(self.max_iter),
                JSONWriter(str(self.folder.metrics)),
                TensorboardXWriter(str(self.folder.path)),
            ]
            chosen.append(hooks.PeriodicWriter(writers, _LOG_PERIOD))
        return chosen

    def train(self) -> dict[str, Report]:
        """Train to the end, and return the score on each labelled test set."""
        logger.info(
            "Training on %d tiles, for the classes %s: steps %d to %d, on %s.",
            *(len(self.tiles), ", ".join(self.classes)),
            *(self.start_iter, self.max_iter, self.cfg.MODEL.DEVICE),
        )
        with ExitStack() as stack:
            if comm.is_main_process():
                stack.enter_context(self.folder.locked())
                if self.start_iter == 0:
                    self._start()  # another run may have begun and ended since this one was built
                self.folder.begin(self.cfg, fresh=self.start_iter == 0)
            self.register_hooks(self.build_hooks())
            self.model.train()
            if self._compiler:
                logger.info("Compiling, which makes the first steps slow. The result is cached.")
            stack.callback(lambda: self._batches.close())
            super().train(self.start_iter, self.max_iter)
            if comm.is_main_process():
                self.folder.checkpoint.unlink(missing_ok=True)
        return {name: part.report for name, part in self.evaluators.items() if part.report}

    def reload_data(self) -> None:
        """Continue on the data sets as they are registered now. Call it between two steps."""
        self.tiles, _ = training_tiles(self.cfg)
        self._batches.close()
        self._batches = training_batches(self.cfg, self.tiles, self._mapper, self._steps_done)
        self.evaluators = self._build_evaluators()

    def seconds_per_step(self, limit: float) -> float:
        """Time a few steps, in about `limit` seconds at most. The trainer is of no use after."""
        times, began = [], time.perf_counter()
        with EventStorage() as self.storage, closing(self._batches):
            for batch in islice(self._batches, _TIMED_STEPS):
                self.stepper.step(batch)
                self.stepper.log()  # waits for the device
                times.append(time.perf_counter())
                if len(times) > 2 and times[-1] - began > limit:
                    break
        return float(np.median(np.diff([began, *times])))

    def run_step(self) -> None:
        began = time.perf_counter()
        batch = next(self._batches)
        self.storage.put_scalar("data_time", time.perf_counter() - began)
        # With a seed per step, a checkpoint needs no generator state.
        seeds = np.random.SeedSequence([self.cfg.SEED, self.iter, comm.get_rank()])
        torch.manual_seed(int(seeds.generate_state(1)[0]))

        with compiled(self._compiler):
            self.stepper.step(batch)
        if self.average:
            self.average.update(self.iter)
        self._steps_done = done = self.iter + 1
        if done % _LOG_PERIOD == 0 or done in (self.start_iter + 1, self.max_iter):
            self.stepper.log()
        loss = self.storage.latest_with_smoothing_hint().get("total_loss", (np.nan,))[0]
        self.progress(f"Training, loss {loss:.2f}", done, self.max_iter)

    def test(self) -> dict[str, Any]:
        """Score the model on DATASETS.TEST and return Detectron2's nested metrics."""
        results = {
            name: run_evaluator(self.predictor, evaluator, self.progress)
            for name, evaluator in self.evaluators.items()
        }
        return next(iter(results.values())) if len(results) == 1 else results

    def _build_evaluators(self) -> dict[str, SceneEvaluator]:
        return {
            name: build_evaluator(self.predictor, name, output_dir=self.folder.results(name))
            for name in self.cfg.DATASETS.TEST
        }

    def _build_model(self, checkpoint: ModelFile | None) -> torch.nn.Module:
        weights = self.cfg.MODEL.WEIGHTS
        if file := checkpoint or (weights and ModelFile.open(Path(weights))):
            return model_from_file(self.cfg, file, self.classes)
        return build_model(self.cfg)

    def _score(self) -> dict[str, Any]:
        """Score the model as it is. With TEST.EVAL_PERIOD, keep the best one so far."""
        with self._interrupt.suspended():
            results = self.test()
        report = next((part.report for part in self.evaluators.values() if part.report), None)
        if self.cfg.TEST.EVAL_PERIOD > 0 and report and comm.is_main_process():
            score = report.mean("ap") or 0
            logger.info("After step %d the mAP is %.1f.", self._steps_done, 100 * score)
            if score >= self.folder.best_score():
                logger.info("That is the best so far: %s", self.folder.best)
                training = {"steps": self._steps_done, "score": score}
                save_model(self.folder.best, self.result, self.cfg, self.classes, training)
        return results

    def _score_if_stopped_while_scoring(self) -> None:
        if self.start_iter and _falls_on(self.start_iter, self.cfg.TEST.EVAL_PERIOD):
            self._score()

    def _save(self) -> None:
        periods = self.cfg.SOLVER.CHECKPOINT_PERIOD, self.cfg.TEST.EVAL_PERIOD
        if self._steps_done == self.max_iter and comm.is_main_process():
            save_model(self.folder.model, self.result, self.cfg, self.classes)
            if self.cfg.TEST.EVAL_PERIOD <= 0:  # or else the best model is still to be settled
                self.folder.checkpoint.unlink(missing_ok=True)
        elif any(_falls_on(self._steps_done, period) for period in periods):
            self._save_checkpoint()

    def _save_to_stop(self) -> None:
        if self._steps_done < self.max_iter and comm.is_main_process():
            self._save_checkpoint()
            logger.info("Saved after step %d. Add --resume to continue.", self._steps_done)

    def _save_checkpoint(self) -> None:
        if comm.is_main_process():
            training: dict[str, Any] = {"steps": self._steps_done, "tiles": len(self.tiles)}
            training["pass"] = self.cfg.SOLVER.IMS_PER_PASS
            training["state"] = self.state
            training["scaler"] = self.stepper.scaler.state_dict()
            state = {"optimizer": solver.optimizer_state(self.optimizer, self.model)}
            state["average"] = self.average.model.state_dict() if self.average else {}
            save_model(self.folder.checkpoint, self.model, self.cfg, self.classes, training, state)


def _falls_on(step: int, period: int) -> bool:
    return period > 0 and step % period == 0
