"""Errors for configs that Detectron2's `DefaultTrainer` or `DefaultPredictor` would get wrong."""

import traceback
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.engine import DefaultPredictor, DefaultTrainer

from aerodet.errors import AerodetError

_ADVICE = "Use aerodet.engine.Trainer instead, which takes the same overrides"


def check_default_engine(cfg: CfgNode) -> None:
    """Raise if either class is building this model, and cannot do what the config says.

    They call no hook and read none of aerodet's keys, so only the call stack reveals them.
    """
    weights = Path(cfg.MODEL.WEIGHTS)
    is_ours = weights.suffix == ".safetensors" or (weights.name and weights.is_dir())
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is DefaultPredictor.__init__.__code__ and is_ours:
            raise AerodetError(
                f"DefaultPredictor cannot read {weights}. Use aerodet.load, or write a .pth with "
                "`aerodet export MODEL --out model.pth`."
            )
        if frame.f_code is DefaultTrainer.__init__.__code__:
            builder = type(frame.f_locals["self"]).build_optimizer
            uses_sgd = getattr(builder, "__func__", None) is DefaultTrainer.build_optimizer.__func__
            if uses_sgd and cfg.SOLVER.ALGORITHM != "sgd":
                raise AerodetError(
                    f"DefaultTrainer would train {cfg.MODEL.META_ARCHITECTURE} with SGD, not with "
                    f"its configured optimiser. {_ADVICE}, or override build_optimizer."
                )
            if cfg.SOLVER.MAX_ITER <= 0:
                raise AerodetError(
                    f"DefaultTrainer ignores SOLVER.EPOCHS. {_ADVICE}, or set SOLVER.MAX_ITER."
                )
