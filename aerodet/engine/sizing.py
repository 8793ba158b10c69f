"""Applying a plan to a config, and sizing a run to a time limit."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from aerodet.config import flatten, positive, set_key
from aerodet.data.augmentation import build_augmentations
from aerodet.engine.model_file import ModelFile
from aerodet.engine.trainer import Trainer
from aerodet.planning.measurements import Measurements
from aerodet.planning.plan import Plan, make_plan
from aerodet.planning.training_data import TrainingData

logger = logging.getLogger(__name__)

# This fraction of the time limit may go to timing a few steps.
_TIMING_FRACTION = 0.05


def sized(
    cfg: CfgNode, splits: TrainingData, given: Mapping[str, Any], deadline: float | None
) -> CfgNode:
    """Return the config with the plan's settings, and with the steps that fit before `deadline`.

    `given` holds the user's own settings. `deadline` is by `time.monotonic`.
    """
    if not cfg.PLAN:
        if deadline is not None:
            cfg.SOLVER.MAX_ITER = _steps_until(deadline, cfg)[0]
            logger.info("%d steps fit in the time.", cfg.SOLVER.MAX_ITER)
        return cfg
    for key in "INPUT.SCALE", "TILES.SIZE", "SOLVER.IMS_PER_BATCH":
        positive(key, given.get(key, 1))
    build_augmentations(cfg)  # checks the user's values
    inherited = _inherit(cfg) if cfg.MODEL.WEIGHTS else {}
    train = Measurements.of(splits.train)
    val = Measurements.of(splits.val) if splits.val else None

    def planned(length: dict[str, int]) -> tuple[Plan, CfgNode]:
        plan, copy = make_plan(cfg.RECIPE, train, val, {**given, **length}, inherited), cfg.clone()
        for key, value in (plan.settings | length).items():
            set_key(copy, key, value)
        return plan, copy

    plan, result = planned({})
    if deadline is not None:
        steps, seconds = _steps_until(deadline, result)
        steps = max(1, round(steps - planned({"SOLVER.MAX_ITER": steps})[0].scoring))
        plan, result = planned({"SOLVER.MAX_ITER": steps})
        plan = plan.timed(seconds)
    logger.info("%s", plan)
    return result


def _inherit(cfg: CfgNode) -> dict[str, Any]:
    """Return the settings that fine-tuning keeps: the scale, the tiles and the queries."""
    stored = ModelFile.open(Path(cfg.MODEL.WEIGHTS)).config
    keys = "INPUT.SCALE", "TILES.SIZE", "TILES.OVERLAP", "MODEL.NUM_QUERIES"
    return {key: stored.get(key, value) for key, value in flatten(cfg) if key in keys}


def _steps_until(deadline: float, cfg: CfgNode) -> tuple[int, float]:
    """Time a few steps. Return how many fit before the deadline, and the seconds of one."""
    cfg, began = cfg.clone(), time.monotonic()
    cfg.SOLVER.MAX_ITER, cfg.MODEL.COMPILE = 1000, "never"
    trainer = Trainer(cfg, overwrite=True)  # it writes nothing until `train`
    building = time.monotonic() - began
    seconds = trainer.seconds_per_step(_TIMING_FRACTION * (deadline - began))
    steps = max(1, int((deadline - time.monotonic() - building) / seconds))
    return min(comm.all_gather((steps, seconds)))  # all processes must take the same number
