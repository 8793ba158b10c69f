"""The trainer behind `aerodet train` and `tools/train_net.py`."""

import inspect
import logging
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from detectron2.engine import HookBase, TrainerBase, default_writers, hooks
from detectron2.evaluation import DatasetEvaluator, inference_on_dataset
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, EventWriter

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
from aerodet.engine import solver, stock, testing
from aerodet.engine.average import build_ema
from aerodet.engine.devices import build_model, compiler_for, model_from_file
from aerodet.engine.interrupt import SaveOnInterrupt
from aerodet.engine.model_file import ModelFile, save_model
from aerodet.engine.processes import by_main, together
from aerodet.engine.run_folder import RunFolder
from aerodet.engine.stepping import Stepper
from aerodet.engine.torch_backend import TorchBackend, build_predictor
from aerodet.engine.unused_keys import warn_of_unused_keys
from aerodet.errors import AerodetError
from aerodet.evaluation.report import Report
from aerodet.inference.predictor import Predictor
from aerodet.inference.settings import Settings
from aerodet.modeling.losses import check_distances
from aerodet.progress import Progress, quietly

logger = logging.getLogger(__name__)

_LOG_PERIOD, _TIMED_STEPS = 20, 12


def _deserves_traceback(record: logging.LogRecord) -> bool:
    error = record.exc_info and record.exc_info[1]
    return not (error and (isinstance(error, AerodetError) or comm.get_world_size() > 1))


# Detectron2's loop logs the traceback of every exception before it passes it on. A user's mistake
# needs none, and nor does a process that fails only because another one has.
logging.getLogger(TrainerBase.__module__).addFilter(_deserves_traceback)


class Trainer(TrainerBase):
    """Trains the config's model on DATASETS.TRAIN, saves it and scores it on DATASETS.TEST.

    All that can be checked is checked when it is built, before anything is written. Extend it as
    Detectron2's `DefaultTrainer`: override a `build_` method or `test`, or register more hooks.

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
        given, cfg = cfg.dump(), stock.with_aerodet_keys(cfg)
        self.cfg = cfg
        self.folder, self.progress = RunFolder(Path(cfg.OUTPUT_DIR)), progress
        self._start = partial(self._starting_point, given, resume, overwrite)
        checkpoint = self._start()
        if resume and not checkpoint:
            logger.info("%s holds no checkpoint, so training starts from step 0.", cfg.OUTPUT_DIR)
        weights = checkpoint or (cfg.MODEL.WEIGHTS and ModelFile.open(Path(cfg.MODEL.WEIGHTS)))
        stock.restore_stock_defaults(cfg, weights.config if weights else {})
        stock.set_channel_count(cfg, cfg.INPUT.BANDS)
        stock.choose_optimizer(cfg, checkpoint.config if checkpoint else {})
        stock.drop_other_detectors(cfg)
        if cfg.TEST.COUNT_ERROR:  # a finished run's config has what was fitted to that model
            cfg.TEST.THRESHOLDS = cfg.TEST.COUNT_ERROR = ()
        self._check_config()
        # What a subclass or a hook must remember when the run is resumed, as JSON values.
        self.state: dict[str, Any] = checkpoint.state if checkpoint else {}
        self.tiles, self.classes = training_tiles(cfg)

        stock.set_class_count(cfg, len(self.classes))
        cfg.INPUT.RESOLUTION = cfg.INPUT.RESOLUTION or training_resolution(cfg)
        if not cfg.INPUT.VALUE_RANGE:
            stored = checkpoint.config.get("INPUT.VALUE_RANGE", ()) if checkpoint else None
            cfg.INPUT.VALUE_RANGE = training_range(cfg) if stored is None else tuple(stored)
        solver.size_schedule(cfg, len(self.tiles) * (WARP_CONTEXT**2 if cfg.INPUT.WARP else 1))
        if cfg.SEED < 0:
            cfg.SEED = checkpoint.config["SEED"] if checkpoint else int(comm.shared_random_seed())
        if checkpoint:
            self.folder.check_same_run(checkpoint, cfg, self.classes, len(self.tiles))
        cfg.freeze()

        torch.manual_seed(cfg.SEED)
        if weights:
            self.model = model_from_file(cfg, weights, self.classes, self.build_model)
        else:
            self.model = self.build_model(cfg)
        self.optimizer = self.build_optimizer(cfg, self.model)
        ema_span = fraction("SOLVER.AVERAGE_OVER", cfg.SOLVER.AVERAGE_OVER)
        self.average = build_ema(self.model, ema_span) if ema_span > 0 else None
        self.result = self.average.module if self.average else self.model
        self.stepper = Stepper(cfg, self.model, self.optimizer)
        self.max_iter = cfg.SOLVER.MAX_ITER
        if checkpoint and checkpoint.training:
            solver.load_optimizer_state(self.optimizer, self.model, checkpoint.tensors("optimizer"))
            self.start_iter = checkpoint.training["steps"]
            if self.average:
                self.average.module.load_state_dict(checkpoint.tensors("average"))
                self.average.n_averaged.fill_(self.start_iter)
            if scale := checkpoint.training.get("scaler"):
                self.stepper.scaler.load_state_dict(scale)
        self.scheduler = self.build_lr_scheduler(cfg, self.optimizer)
        solver.fast_forward(self.scheduler, self.start_iter)
        self._batches = self._load(self.start_iter)
        left = (self.max_iter - self.start_iter) * cfg.SOLVER.IMS_PER_BATCH
        self._compiler = compiler_for(cfg, left / comm.get_world_size())
        self._steps_done, self._interrupt = self.start_iter, SaveOnInterrupt(self._save_to_stop)

        self.predictor = build_predictor(cfg, self.result, self.classes)
        self.evaluators = self._build_evaluators()
        # For hooks that save a .pth, such as Detectron2's `BestCheckpointer`.
        self.checkpointer = DetectionCheckpointer(self.result, cfg.OUTPUT_DIR)

    @classmethod
    def build_model(cls, cfg: CfgNode) -> torch.nn.Module:
        return build_model(stock.with_aerodet_keys(cfg))

    @classmethod
    def build_mapper(cls, cfg: CfgNode, classes: list[str]) -> Callable[[Tile], Record]:
        return TileMapper(cfg, classes=classes)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: torch.nn.Module) -> torch.optim.Optimizer:
        return solver.build_optimizer(cfg, model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
        return solver.build_scheduler(cfg, optimizer)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable[list[Record]]:
        """Return batches of tiles. If this is overridden, a resumed run restarts the loader."""
        return cls._tile_batches(cfg, *training_tiles(cfg), 0)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Iterable[list[Record]] | None:
        """Return None to tile each image as prediction does, or a loader of untiled inputs."""
        return None

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
        cfg, results = stock.with_aerodet_keys(cfg), RunFolder(Path(cfg.OUTPUT_DIR)).results
        stock.set_box_type(cfg)
        model = Settings.from_config(cfg), testing.training_classes(cfg)
        return testing.build_evaluator(*model, dataset_name, results(dataset_name))

    def build_writers(self) -> list[EventWriter]:
        return default_writers(self.cfg.OUTPUT_DIR, self.max_iter)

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
            chosen.append(hooks.PeriodicWriter(self.build_writers(), _LOG_PERIOD))
        return chosen

    def resume_or_load(self, resume: bool = True) -> None:
        """For scripts written for `DefaultTrainer`. The constructor has loaded the weights."""
        if self.folder.checkpoint.exists() and resume != (self.start_iter > 0):
            raise AerodetError(
                f"Set this when the trainer is built: Trainer(cfg, resume={resume})."
            )

    def train(self) -> dict[str, Report]:
        """Train to the end, and return the score on each labelled test set."""
        logger.info(
            "Training on %d tiles, for the classes %s: steps %d to %d, on %s.",
            *(len(self.tiles), ", ".join(self.classes)),
            *(self.start_iter, self.max_iter, self.cfg.MODEL.DEVICE),
        )
        with ExitStack() as stack:
            by_main(partial(self._begin, stack))
            self.register_hooks(self.build_hooks())
            self.model.train()
            if self._compiler:
                logger.info("Compiling, which makes the first steps slow. The result is cached.")
            stack.callback(lambda: self._batches.close())
            super().train(self.start_iter, self.max_iter)
            if comm.is_main_process():
                self.folder.checkpoint.unlink(missing_ok=True)
        return self._reports()

    def reload_data(self) -> None:
        """Continue on the data sets as they are registered now. Call it between two steps."""
        self.tiles, _ = training_tiles(self.cfg)
        self._batches.close()
        self._batches = self._load(self._steps_done)
        self.evaluators = self._build_evaluators()

    def seconds_per_step(self, limit: float) -> float:
        """Time a few steps, in about `limit` seconds at most. Discard the trainer afterwards."""
        times, began = [], time.perf_counter()
        with EventStorage() as self.storage, closing(self._batches):
            for _ in range(_TIMED_STEPS):
                self.stepper.step(self._next_batch())
                self.stepper.log()  # waits for the device
                times.append(time.perf_counter())
                if len(times) > 2 and any(comm.all_gather(times[-1] - began > limit)):
                    break
        return float(np.median(np.diff([began, *times])))

    def run_step(self) -> None:
        began = time.perf_counter()
        batch = self._next_batch()
        self.storage.put_scalar("data_time", time.perf_counter() - began)
        # With a seed per step, a checkpoint needs no generator state.
        seeds = np.random.SeedSequence([self.cfg.SEED, self.iter, comm.get_rank()])
        torch.manual_seed(int(seeds.generate_state(1)[0]))

        with compiled(self._compiler):
            self.stepper.step(batch)
        if self.average:
            self.average.update_parameters(self.model)
        self._steps_done = done = self.iter + 1
        if done % _LOG_PERIOD == 0 or done in (self.start_iter + 1, self.max_iter):
            self.stepper.log()
        loss = self.storage.latest_with_smoothing_hint().get("total_loss", (np.nan,))[0]
        self.progress(f"Training, loss {loss:.2f}", done, self.max_iter)

    @classmethod
    def test(
        cls,
        cfg: CfgNode,
        model: torch.nn.Module,
        evaluators: DatasetEvaluator | Sequence[DatasetEvaluator] | None = None,
    ) -> dict[str, Any]:
        """Score a model on DATASETS.TEST, with one evaluator each, and return nested metrics."""
        if evaluators is None:
            evaluators = [cls.build_evaluator(cfg, name) for name in cfg.DATASETS.TEST]
        cfg = stock.with_aerodet_keys(cfg)
        stock.set_box_type(cfg)
        predictor = build_predictor(cfg, model, testing.training_classes(cfg))
        several = evaluators if isinstance(evaluators, Sequence) else [evaluators]
        return cls._test(cfg, predictor, several, quietly)

    @classmethod
    def _test(
        cls,
        cfg: CfgNode,
        predictor: Predictor,
        evaluators: Sequence[DatasetEvaluator],
        progress: Progress,
    ) -> dict[str, Any]:
        results, model = {}, TorchBackend.of(predictor).model
        for name, evaluator in zip(cfg.DATASETS.TEST, evaluators, strict=True):
            if (loader := cls.build_test_loader(cfg, name)) is None:
                results[name] = testing.run_any_evaluator(predictor, evaluator, name, progress)
            else:
                results[name] = inference_on_dataset(model, loader, evaluator)
        return next(iter(results.values())) if len(results) == 1 else results

    @classmethod
    def _overrides(cls, method: str) -> bool:
        return inspect.getattr_static(cls, method) is not vars(Trainer)[method]

    def _starting_point(self, given: str, resume: bool, overwrite: bool) -> ModelFile | None:
        folder = self.folder
        others = folder.model, folder.checkpoint, folder.best, folder.metrics, folder.curve
        # Detectron2's `default_setup` leaves a dump of the given config, which is no loss.
        if folder.config.is_file() and not any(path.exists() for path in others):
            overwrite |= folder.config.read_text("utf-8", "replace") == given
        try:
            return folder.starting_point(resume=resume, overwrite=overwrite)
        except AerodetError as error:
            error.add_note("In Python: Trainer(cfg, resume=True) or Trainer(cfg, overwrite=True).")
            raise

    def _begin(self, stack: ExitStack) -> None:
        stack.enter_context(self.folder.locked())
        if self.start_iter == 0:
            self._start()  # another run may have begun and ended since this one was built
        self.folder.begin(stock.portable_config(self.cfg), fresh=self.start_iter == 0)

    def _check_config(self) -> None:
        fraction("INPUT.MOSAIC", self.cfg.INPUT.MOSAIC)
        check_distances(self.cfg)
        stock.check_heading(self.cfg)
        warn_of_unused_keys(self.cfg, self._overrides)
        for key in "MASK_ON", "KEYPOINT_ON", "LOAD_PROPOSALS":
            if self.cfg.MODEL[key] and not self._overrides("build_train_loader"):
                raise AerodetError(
                    f"aerodet's tiles have only boxes. Set MODEL.{key} False, or override "
                    "Trainer.build_train_loader."
                )

    def _next_batch(self) -> list[Record]:
        with together():
            if (batch := next(self._batches, None)) is None:
                raise AerodetError(
                    f"The training loader ended after {self.iter} steps. It must repeat."
                )
        return batch

    def _load(self, start: int) -> Generator[list[Record]]:
        if self._overrides("build_train_loader"):
            return (batch for batch in self.build_train_loader(self.cfg))
        return self._tile_batches(self.cfg, self.tiles, self.classes, start)

    @classmethod
    def _tile_batches(
        cls, cfg: CfgNode, tiles: list[Tile], classes: list[str], start: int
    ) -> Generator[list[Record]]:
        if cfg.INPUT.FORMAT != "BGR":
            return training_batches(cfg, tiles, cls.build_mapper(cfg, classes), start)
        (as_rgb := stock.with_aerodet_keys(cfg)).INPUT.FORMAT = "RGB"
        batches = cls._tile_batches(as_rgb, tiles, classes, start)
        return ([item | {"image": item["image"].flip(0)} for item in batch] for batch in batches)

    def _build_evaluators(self) -> dict[str, Any]:
        return {name: self.build_evaluator(self.cfg, name) for name in self.cfg.DATASETS.TEST}

    def _reports(self) -> dict[str, Report]:
        reports = {name: getattr(part, "report", None) for name, part in self.evaluators.items()}
        return {name: report for name, report in reports.items() if isinstance(report, Report)}

    def _score(self) -> dict[str, Any]:
        """Score the model as it is. With TEST.EVAL_PERIOD, keep the best one so far."""
        with self._interrupt.suspended():
            evaluators = list(self.evaluators.values())
            if self._overrides("test"):
                results = self.test(self.cfg, self.result, evaluators)
            else:
                results = self._test(self.cfg, self.predictor, evaluators, self.progress)
        report = next(iter(self._reports().values()), None)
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
        if self._steps_done == self.max_iter:
            by_main(self._save_result)
        elif any(_falls_on(self._steps_done, period) for period in periods):
            self._save_checkpoint()

    def _save_result(self) -> None:
        save_model(self.folder.model, self.result, self.cfg, self.classes)
        if not self._may_change_after_scoring():
            self.folder.checkpoint.unlink(missing_ok=True)

    def _may_change_after_scoring(self) -> bool:
        """Whether a run that is stopped in its last scoring has yet to choose its best model."""
        return self.cfg.TEST.EVAL_PERIOD > 0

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
            state["average"] = self.average.module.state_dict() if self.average else {}
            save_model(self.folder.checkpoint, self.model, self.cfg, self.classes, training, state)


def _falls_on(step: int, period: int) -> bool:
    return period > 0 and step % period == 0
