"""The optimiser and its schedule."""

import math
import warnings
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import Backbone
from detectron2.solver import LRMultiplier, WarmupParamScheduler
from detectron2.solver import build_optimizer as build_stock_optimizer
from detectron2.utils import comm
from fvcore.common.param_scheduler import CosineParamScheduler, MultiStepParamScheduler
from torch import Tensor, nn

from aerodet.config import choice, positive
from aerodet.engine.muon import Muon
from aerodet.errors import AerodetError
from aerodet.modeling.layers import ClassLayer


def size_schedule(cfg: CfgNode, tiles: float) -> None:
    """Fill in SOLVER.MAX_ITER, STEPS and WARMUP_ITERS for a data set of this many tiles."""
    solver, processes = cfg.SOLVER, comm.get_world_size()
    if positive("SOLVER.IMS_PER_BATCH", solver.IMS_PER_BATCH) % processes:
        raise AerodetError(
            f"SOLVER.IMS_PER_BATCH must be a multiple of the {processes} processes, but it is "
            f"{solver.IMS_PER_BATCH}. `aerodet train` sets it with --batch."
        )
    if solver.MAX_ITER <= 0:
        samples = positive("SOLVER.EPOCHS", solver.EPOCHS) * tiles
        solver.MAX_ITER = math.ceil(samples / solver.IMS_PER_BATCH)
    steps = solver.STEPS or [round(fraction * solver.MAX_ITER) for fraction in solver.DECAY_AT]
    solver.STEPS = tuple(sorted({step for step in steps if 0 < step < solver.MAX_ITER}))
    solver.WARMUP_ITERS = min(solver.WARMUP_ITERS, solver.MAX_ITER // 10)


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Return fused AdamW, Muon or Detectron2's SGD, with the backbone at its own learning rate."""
    solver, pretrained = cfg.SOLVER, _backbone_parameters(model)
    algorithm = choice("SOLVER.ALGORITHM", solver.ALGORITHM, ("auto", "adamw", "muon", "sgd"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    lr = positive("SOLVER.BASE_LR", solver.BASE_LR)
    if algorithm == "sgd":
        return _build_sgd(cfg, model, pretrained)
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p not in pretrained]},
        {"params": [p for p in trained if p in pretrained], "lr": lr * solver.BACKBONE_LR_FACTOR},
    ]
    if algorithm == "muon":
        layers = [part for part in model.modules() if isinstance(part, ClassLayer)]
        by_class = {parameter for part in layers for parameter in part.parameters()}
        groups[0]["params"] = [p for p in groups[0]["params"] if p not in by_class]
        groups[1]["relative"] = True
        groups.append({"params": [p for p in trained if p in by_class], "adamw": True})
        return Muon(groups, lr, solver.WEIGHT_DECAY)
    return torch.optim.AdamW(groups, lr, weight_decay=solver.WEIGHT_DECAY, fused=True)


def _backbone_parameters(model: nn.Module) -> set[Tensor]:
    """An FPN is a `Backbone` too, but is not pretrained. So only the innermost ones count."""

    def backbones(module: nn.Module) -> list[nn.Module]:
        return [part for part in module.modules() if isinstance(part, Backbone)]

    innermost = [part for part in backbones(model) if len(backbones(part)) == 1]
    return {parameter for part in innermost for parameter in part.parameters()}


def _build_sgd(cfg: CfgNode, model: nn.Module, backbone: set[Tensor]) -> torch.optim.Optimizer:
    clipping = cfg.SOLVER.CLIP_GRADIENTS
    if clipping.ENABLED and clipping.CLIP_TYPE not in ("value", "norm"):
        raise AerodetError(
            "SOLVER.CLIP_GRADIENTS.CLIP_TYPE must be value or norm. For the norm of the whole "
            "model's gradient, use SOLVER.CLIP_NORM."
        )
    optimizer, factor = build_stock_optimizer(cfg, model), cfg.SOLVER.BACKBONE_LR_FACTOR
    for group in list(optimizer.param_groups) if factor != 1 else ():
        slower = [parameter for parameter in group["params"] if parameter in backbone]
        group["params"] = [parameter for parameter in group["params"] if parameter not in backbone]
        optimizer.add_param_group(group | {"params": slower, "lr": group["lr"] * factor})
    return optimizer


def build_scheduler(cfg: CfgNode, optimizer: torch.optim.Optimizer) -> LRMultiplier:
    """Return Detectron2's step or cosine schedule with its warm-up."""
    solver, kinds = cfg.SOLVER, ("WarmupMultiStepLR", "WarmupCosineLR")
    if choice("SOLVER.LR_SCHEDULER_NAME", solver.LR_SCHEDULER_NAME, kinds) == "WarmupCosineLR":
        shape = CosineParamScheduler(1, 0)
    else:
        factors = [solver.GAMMA**drops for drops in range(len(solver.STEPS) + 1)]
        shape = MultiStepParamScheduler(factors, milestones=[*solver.STEPS, solver.MAX_ITER])
    if solver.WARMUP_ITERS > 0:
        length = solver.WARMUP_ITERS / solver.MAX_ITER
        shape = WarmupParamScheduler(shape, solver.WARMUP_FACTOR, length, solver.WARMUP_METHOD)
    return LRMultiplier(optimizer, shape, solver.MAX_ITER)


def fast_forward(scheduler: Any, steps: int) -> None:
    """Advance any of PyTorch's schedulers by `steps`, so that a checkpoint need not hold it."""
    if isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
        with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped
            for _ in range(steps):
                scheduler.step()


def optimizer_state(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[str, Tensor]:
    """Return the optimiser's tensors as `<parameter>/<name>`."""
    return {
        f"{name}/{key}": value
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
    }


def load_optimizer_state(
    optimizer: torch.optim.Optimizer, model: nn.Module, tensors: dict[str, Tensor]
) -> None:
    parameters = dict(model.named_parameters())
    for path, value in tensors.items():
        name, _, key = path.rpartition("/")
        parameter = parameters[name]
        # The fused step needs each moment laid out in memory as its parameter is.
        buffer = torch.empty_like(parameter) if value.ndim else parameter.new_empty(())
        optimizer.state[parameter][key] = buffer.copy_(value)
