"""Stopping Detectron2's `DefaultTrainer` where it would ignore a model's config."""

import traceback

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer

from aerodet.errors import AerodetError

_ADVICE = "Use aerodet.engine.Trainer in its place, which takes the same overrides"


def check_default_trainer(cfg: CfgNode) -> None:
    """Raise if a `DefaultTrainer` is building this model, and would train it wrongly.

    That trainer asks a model nothing and reads no key of ours, so only the call stack shows it.
    """
    for frame, _ in traceback.walk_stack(None):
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
