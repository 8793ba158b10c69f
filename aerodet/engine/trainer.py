"""The trainer behind `aerodet train` and `tools/train_net.py`."""

import logging
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.engine import HookBase, TrainerBase, hooks
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, JSONWriter, TensorboardXWriter
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from aerodet.data.catalog import Record
from aerodet.data.cutting import Tile
from aerodet.data.loader import training_batches, training_resolution, training_tiles
from aerodet.data.mapper import TileMapper
from aerodet.engine import solver
from aerodet.engine.devices import build_model, model_from_file
from aerodet.engine.interrupt import SaveOnInterrupt
from aerodet.engine.model_file import ModelFile, save_model
from aerodet.engine.predictor import Predictor, Progress, quietly
from aerodet.engine.run_folder import RunFolder
from aerodet.engine.testing import build_evaluator, run_evaluator
from aerodet.errors import AerodetError
from aerodet.evaluation.report import Report

logger = logging.getLogger(__name__)

_LOG_PERIOD = 20
_MAX_BAD_STEPS = 10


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
        checkpoint = self.folder.starting_point(resume=resume, overwrite=overwrite)
        self.tiles, self.classes = training_tiles(cfg)

        cfg.defrost()
        cfg.MODEL.NUM_CLASSES = len(self.classes)
        cfg.INPUT.RESOLUTION = cfg.INPUT.RESOLUTION or training_resolution(cfg)
        solver.size_schedule(cfg, len(self.tiles))
        if cfg.SEED < 0:
            cfg.SEED = checkpoint.config["SEED"] if checkpoint else int(comm.shared_random_seed())
        if checkpoint:
            self.folder.check_same_run(checkpoint, cfg, self.classes, len(self.tiles))
        cfg.freeze()

        torch.manual_seed(cfg.SEED)
        self.model = self._build_model(checkpoint)
        self.optimizer = self.build_optimizer(cfg, self.model)
        self.max_iter = cfg.SOLVER.MAX_ITER
        if checkpoint and checkpoint.training:
            solver.load_optimizer_state(self.optimizer, self.model, checkpoint.tensors("optimizer"))
            self.start_iter = checkpoint.training["steps"]
        self.scheduler = solver.build_scheduler(cfg, self.optimizer, self.start_iter)
        mapper = self.build_mapper(cfg, self.classes)
        self._batches = training_batches(cfg, self.tiles, mapper, self.start_iter)
        self._parallel_model: Any = self.model
        if comm.get_world_size() > 1:
            self._parallel_model = DistributedDataParallel(self.model, broadcast_buffers=False)

        self.predictor = Predictor(cfg, self.model, self.classes)
        self.evaluators = {
            name: build_evaluator(self.predictor, name, output_dir=self.folder.results(name))
            for name in cfg.DATASETS.TEST
        }
        self._unlogged: list[Tensor] = []
        self._loss_names: list[str] = []
        self._bad_steps = 0

    @classmethod
    def build_mapper(cls, cfg: CfgNode, classes: list[str]) -> Callable[[Tile], Record]:
        return TileMapper(cfg, classes=classes)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: torch.nn.Module) -> torch.optim.Optimizer:
        return solver.build_optimizer(cfg, model)

    def build_hooks(self) -> list[HookBase]:
        """Return the hooks in order. The model is saved before it is scored."""
        saving = hooks.CallbackHook(after_step=lambda _: self._save())
        # Detectron2's hook would also score a run whose last step failed.
        scoring = hooks.EvalHook(
            self.cfg.TEST.EVAL_PERIOD, lambda: self.test() if self.iter != self.max_iter - 1 else {}
        )
        chosen = [hooks.IterationTimer(), hooks.LRScheduler(), saving]
        chosen += [SaveOnInterrupt(self._save_to_stop), scoring]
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
            "Training on %d tiles with %d objects of %d classes (%s): steps %d to %d, on %s.",
            *(len(self.tiles), sum(len(tile.objects) for tile in self.tiles), len(self.classes)),
            *(", ".join(self.classes), self.start_iter, self.max_iter, self.cfg.MODEL.DEVICE),
        )
        if comm.is_main_process():
            self.folder.begin(self.cfg, fresh=self.start_iter == 0)
        self.register_hooks(self.build_hooks())
        self.model.train()
        super().train(self.start_iter, self.max_iter)
        return {name: part.report for name, part in self.evaluators.items() if part.report}

    def run_step(self) -> None:
        began = time.perf_counter()
        batch = next(self._batches)
        self.storage.put_scalar("data_time", time.perf_counter() - began)
        # With a seed per step, a checkpoint needs no generator state.
        seeds = np.random.SeedSequence([self.cfg.SEED, self.iter, comm.get_rank()])
        torch.manual_seed(int(seeds.generate_state(1)[0]))

        self.optimizer.zero_grad()
        values = self._accumulate(batch)
        limit = self.cfg.SOLVER.CLIP_NORM or torch.inf
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit, foreach=True)
        if self.optimizer.defaults.get("fused"):
            # It skips its step on this flag, and the host need not wait to know.
            self.optimizer.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
            self.optimizer.step()
        elif norm.isfinite():
            self.optimizer.step()

        self._unlogged.append(torch.cat([values, norm[None]]))
        done = self.iter + 1
        if done % _LOG_PERIOD == 0 or done in (self.start_iter + 1, self.max_iter):
            self._log_losses()
        loss = self.storage.latest_with_smoothing_hint().get("total_loss", (np.nan,))[0]
        self.progress(f"Training, loss {loss:.2f}", done, self.max_iter)

    def test(self) -> dict[str, Any]:
        """Score the model on DATASETS.TEST and return Detectron2's nested metrics."""
        results = {
            name: run_evaluator(self.predictor, evaluator, self.progress)
            for name, evaluator in self.evaluators.items()
        }
        return next(iter(results.values())) if len(results) == 1 else results

    def _accumulate(self, batch: list[Record]) -> Tensor:
        """Add up the batch's gradient in passes of SOLVER.IMS_PER_PASS, and return its losses."""
        size = self.cfg.SOLVER.IMS_PER_PASS or len(batch)
        # With the whole step's count as their normaliser, the passes add up to one large batch.
        step = {"step_objects": sum(len(item["instances"].gt_classes) for item in batch)}
        passes = []
        for start in range(0, len(batch), size):
            hold = start + size < len(batch) and comm.get_world_size() > 1
            with self._parallel_model.no_sync() if hold else nullcontext():
                losses = self._parallel_model([item | step for item in batch[start : start + size]])
                passes.append(torch.stack(list(losses.values())))
                passes[-1].sum().backward()
            self._loss_names = list(losses)
        return torch.stack(passes).detach().sum(0)

    def _build_model(self, checkpoint: ModelFile | None) -> torch.nn.Module:
        weights = self.cfg.MODEL.WEIGHTS
        if file := checkpoint or (weights and ModelFile.open(Path(weights))):
            return model_from_file(self.cfg, file, self.classes)
        return build_model(self.cfg)

    def _log_losses(self) -> None:
        """Fetch the last steps' losses in one copy, and stop a run that has diverged."""
        table = torch.stack(self._unlogged) / comm.get_world_size()
        self._unlogged.clear()
        if comm.get_world_size() > 1:
            dist.all_reduce(table)
        for *losses, norm in table.tolist():
            if np.isfinite(sum(losses) + norm):
                self._bad_steps = 0
                named = dict(zip(self._loss_names, losses, strict=True))
                self.storage.put_scalars(total_loss=sum(losses), gradient_norm=norm, **named)
                continue
            self._bad_steps += 1
            logger.warning("A step before %d was not finite and was skipped.", self.iter + 2)
            if self._bad_steps >= min(_MAX_BAD_STEPS, self.max_iter / 2):
                raise AerodetError(
                    f"Training diverged: {self._bad_steps} steps in a row were not finite. The "
                    f"likely cause is too high a SOLVER.BASE_LR ({self.cfg.SOLVER.BASE_LR})."
                )

    def _save(self) -> None:
        done, period = self.iter + 1, self.cfg.SOLVER.CHECKPOINT_PERIOD
        if not comm.is_main_process():
            return
        if done == self.max_iter:
            save_model(self.folder.model, self.model, self.cfg, self.classes)
            self.folder.checkpoint.unlink(missing_ok=True)
        elif period > 0 and done % period == 0:
            self._save_checkpoint()

    def _save_to_stop(self) -> None:
        if self.iter + 1 < self.max_iter:
            self._save_checkpoint()
            logger.info("Saved after step %d. Add --resume to continue.", self.iter + 1)

    def _save_checkpoint(self) -> None:
        training = {"steps": self.iter + 1, "tiles": len(self.tiles)}
        state = solver.optimizer_state(self.optimizer, self.model)
        save_model(self.folder.checkpoint, self.model, self.cfg, self.classes, training, state)
