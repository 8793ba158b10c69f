"""One step of the optimiser, and the record of its losses."""

import logging
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from aerodet.compiling import compiled
from aerodet.data.catalog import Record
from aerodet.engine.memory import Passes, enough_memory
from aerodet.engine.processes import average_gradients, copy_main_weights, together
from aerodet.errors import AerodetError
from aerodet.modeling.detector import QueryDetector
from aerodet.modeling.precision import number_type, read_precision
from aerodet.modeling.structures import Step
from aerodet.torch_private import step_unless

logger = logging.getLogger(__name__)

_MAX_BAD_STEPS = 10


class Stepper:
    """Updates a model from batches. A step whose loss or gradient is not finite changes nothing.

    Unlike under `DistributedDataParallel`, processes exchange nothing during the passes. So
    one that runs out of memory can repeat its part of the batch in smaller passes.
    """

    def __init__(self, cfg: CfgNode, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.solver, self.model, self.optimizer = cfg.SOLVER, model, optimizer
        self.passes, self._fitted = Passes(model, cfg.SOLVER.IMS_PER_PASS), False
        copy_main_weights(model)
        device = torch.device(cfg.MODEL.DEVICE)
        # Small gradients would vanish in fp16. A low initial loss scale avoids early overflows.
        fp16 = number_type(device, read_precision(cfg)) == torch.float16
        self.scaler = torch.amp.GradScaler(device.type, init_scale=128, enabled=fp16)
        self._normalises_per_step = isinstance(model, QueryDetector)  # others do so per pass
        self._unlogged: list[Tensor] = []
        self._loss_names: list[str] = []
        self._bad_steps = 0

    def step(self, batch: list[Record]) -> None:
        """Call `torch.manual_seed` before each step: the denoising queries start from that seed."""
        counts = [len(item["instances"].gt_classes) for item in batch]
        normaliser = max(1, sum(comm.all_gather(sum(counts)))) / comm.get_world_size()
        # With the whole step's normaliser and noise, the passes add up to one large batch.
        step = Step(counts, 0, torch.initial_seed(), normaliser)
        with together():
            if not self._fitted:
                with compiled(None):  # a trial's shapes are not worth compiling for
                    self.passes.fit_training(partial(self._trial, batch, step), len(batch))
                self._fitted = True
            losses = self.passes.run(partial(self._accumulate, batch, step), len(batch))
        with enough_memory("The optimiser's state does not fit: use a smaller model."):
            average_gradients(self.model)
            self.scaler.unscale_(self.optimizer)
            limit = self.solver.CLIP_NORM or torch.inf
            norm = nn.utils.clip_grad_norm_(self.model.parameters(), limit, foreach=True)
            if self.optimizer.defaults.get("fused"):
                step_unless(~norm.isfinite(), self.optimizer)
            elif norm.isfinite():
                self.optimizer.step()
        self.scaler.update()
        self._unlogged.append(torch.cat([losses, norm[None]]))

    def log(self) -> None:
        """Fetch the last steps' losses in one copy, and stop a run that has diverged."""
        table, storage = torch.stack(self._unlogged) / comm.get_world_size(), get_event_storage()
        self._unlogged.clear()
        if comm.get_world_size() > 1:
            dist.all_reduce(table)
        for step, (*losses, norm) in enumerate(table.tolist(), storage.iter + 2 - len(table)):
            if np.isfinite(sum(losses) + norm):
                self._bad_steps = 0
                named = dict(zip(self._loss_names, losses, strict=True))
                storage.put_scalars(total_loss=sum(losses), gradient_norm=norm, **named)
                continue
            self._bad_steps += 1
            logger.warning("Step %d was not finite and was skipped.", step)
            if self._bad_steps >= min(_MAX_BAD_STEPS, self.solver.MAX_ITER / 2):
                raise self.diverged(f"{self._bad_steps} steps in a row were not finite")

    def diverged(self, symptom: str) -> AerodetError:
        fp16 = ", or fp16: try MODEL.PRECISION fp32" if self.scaler.is_enabled() else ""
        return AerodetError(
            f"Training diverged: {symptom}. The likely cause is too high a SOLVER.BASE_LR "
            f"({self.solver.BASE_LR}){fp16}."
        )

    def _accumulate(self, batch: list[Record], step: Step, size: int) -> Tensor:
        """Accumulate the batch's gradient in passes of `size` tiles, and return its losses."""
        self.optimizer.zero_grad()
        passes = []
        for start in range(0, len(batch), size):
            part = batch[start : start + size]
            weight = 1 if self._normalises_per_step else len(part) / len(batch)
            losses = weight * self._losses(part, step._replace(first=start))
            total = self.scaler.scale(losses.sum())
            # Propagate NaN from a loss that is not finite, so that every rank skips the step.
            total.backward(1 + 0 * total.detach())
            passes.append(losses.detach())
        return torch.stack(passes).sum(0)

    def _trial(self, batch: list[Record], step: Step, tiles: int) -> Tensor:
        largest = sorted(batch, key=lambda item: item["image"].numel())[-tiles:]
        counts = [len(item["instances"].gt_classes) for item in largest]
        return self._losses(largest, step._replace(counts=counts))

    def _losses(self, part: list[Record], step: Step) -> Tensor:
        try:
            losses = self.model([item | {"step": step} for item in part])
        except FloatingPointError as error:  # how Detectron2's own models report divergence
            raise self.diverged(str(error).partition(".")[0]) from None
        self._loss_names = list(losses)
        return torch.stack(list(losses.values()))
