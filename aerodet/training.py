"""From a folder of labelled images to a trained model."""

import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from aerodet.config import flatten, merge_overrides, positive
from aerodet.engine.calibrating_trainer import CalibratingTrainer
from aerodet.engine.datasets import use_data
from aerodet.engine.model_file import ModelFile
from aerodet.engine.run_folder import RunFolder
from aerodet.engine.sizing import sized
from aerodet.engine.stock import check_heading
from aerodet.engine.survey import Survey
from aerodet.engine.trainer import Trainer
from aerodet.errors import AerodetError
from aerodet.evaluation.report import Report
from aerodet.formats.choices import LabelOptions
from aerodet.model_zoo import (
    AnyPath,
    default_config,
    fine_tuning_config,
    get_config,
    resuming_config,
)
from aerodet.planning import plan
from aerodet.planning.measurements import Measurements
from aerodet.planning.training_data import TrainingData
from aerodet.progress import Progress, quietly

logger = logging.getLogger(__name__)


def train(
    data: AnyPath,
    out: AnyPath,
    model: AnyPath | CfgNode | None = None,
    *,
    epochs: float | None = None,
    minutes: float | None = None,
    weights: AnyPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    overrides: Sequence[Any] = (),
    bands: Sequence[int] = (),
    area: AnyPath | None = None,
    format: str | None = None,
    point_size: float | None = None,
    layer: str | None = None,
    class_field: str | None = None,
    heading: bool = False,
    progress: Progress = quietly,
) -> Report | None:
    """Train on a folder or a registered data set, and leave `out/model.safetensors`.

    Return the metrics on the validation data, if there is any. Without `model`, train the one in
    `weights`, or else the one that suits the labels and the device.

    Args:
        minutes: make the run take about this long on this machine.
        bands: the rasters' bands to learn from, counted from 1; by default red, green and blue.
        area: a file of polygons within which the labels are complete.
        heading: learn each object's front, which is its label's first side.
    """
    deadline = None if minutes is None else time.monotonic() + 60 * positive("minutes", minutes)
    folder = RunFolder(Path(out))
    checkpoint = folder.starting_point(resume=resume, overwrite=overwrite)
    overrides = [*(["INPUT.BANDS", tuple(bands)] if bands else []), *overrides]
    overrides = ["MODEL.HEADING", True, *overrides] if heading else overrides
    settings = _settings(out, epochs, weights, overrides)
    requested = _requested_config(model, weights, out if resume else None, overrides)
    cfg = requested or default_config()
    bands_before = tuple(cfg.INPUT.BANDS)
    merge_overrides(cfg, settings)
    given = {key: value for key, value in flatten(cfg) if key in settings[::2]}
    if not checkpoint:
        inherited = weights and model is None and "INPUT.VALUE_RANGE" not in given
        if inherited and bands_before != tuple(cfg.INPUT.BANDS):
            cfg.INPUT.VALUE_RANGE = ()
        folder.protect_inputs(
            [cfg.MODEL.WEIGHTS or None, None if isinstance(model, CfgNode) else model]
        )
    if minutes is not None and given.keys() & {"SOLVER.EPOCHS", "SOLVER.MAX_ITER"}:
        raise AerodetError("Give the run's length once: in minutes, in epochs or in steps.")

    if checkpoint:
        cfg.PLAN = checkpoint.config.get("PLAN", False) and bool(checkpoint.state)
    else:
        named = model is None or (isinstance(model, str) and model in plan.MODELS)
        cfg.PLAN &= named and (requested is None or cfg.RECIPE in plan.MODELS)
    if requested is not None:
        check_heading(cfg)
    area_file = Path(area) if area else None
    options = LabelOptions(format, point_size, layer, class_field, area_file, cfg.MODEL.HEADING)
    splits = use_data(cfg, str(data), options, checkpoint, "DATASETS.TEST" in given)
    if requested is None:
        cfg = _default_model(cfg, splits, settings)
    if checkpoint:
        _continue_schedule(cfg, checkpoint, given, timed=minutes is not None)
    else:
        if obstacle := splits.obstacle():
            _fail(obstacle, cfg, given)
        cfg.TEST.THRESHOLDS, cfg.TEST.COUNT_ERROR = given.get("TEST.THRESHOLDS", ()), ()
        if cfg.TEST.UPRIGHT_BOXES and weights and "TEST.UPRIGHT_BOXES" not in given:
            cfg.TEST.UPRIGHT_BOXES = not Measurements.of(splits.train).oriented
        cfg = sized(cfg, splits, given, deadline)

    trainer_class = CalibratingTrainer if cfg.PLAN else Trainer
    trainer = trainer_class(cfg, resume=resume, overwrite=overwrite, progress=progress)
    if not checkpoint:
        period = cfg.TEST.EVAL_PERIOD  # no model file keeps this key
        trainer.state |= {"given": list(given), "earlier": splits.earlier, "eval_period": period}
        start = ModelFile.open(Path(cfg.MODEL.WEIGHTS)).config if cfg.MODEL.WEIGHTS else {}
        trainer.state["earlier_error"] = start.get("TEST.COUNT_ERROR", ())
    trainer.register_hooks([Survey(splits)] if splits.presumed else [])
    report = next(iter(trainer.train().values()), None)
    if not (report and isinstance(trainer, CalibratingTrainer) and trainer.calibration):
        return report
    if not trainer.calibration.is_usable:
        advice = "Train for longer, add labels, or look at them with `aerodet visualize --labels`."
        problem = f"The model in {out} is not usable. {trainer.calibration} {advice}"
        _fail(problem, cfg, trainer.state["given"])
    return replace(report, summary=f"\n{trainer.calibration}")


def _continue_schedule(
    cfg: CfgNode, checkpoint: ModelFile, given: Collection[str], timed: bool
) -> None:
    """Restore the settings that a stopped run computed and that this command would not repeat."""
    if cfg.PLAN and "TEST.EVAL_PERIOD" not in given:
        cfg.TEST.EVAL_PERIOD = checkpoint.state["eval_period"]
    if timed or (cfg.SOLVER.MAX_ITER <= 0 and checkpoint.state.get("background")):
        cfg.SOLVER.MAX_ITER = checkpoint.config["SOLVER.MAX_ITER"]


def _fail(problem: str, cfg: CfgNode, given: Collection[str]) -> None:
    """Raise, unless the user has set the schedule: such a run may be only a trial."""
    if cfg.PLAN and not any(key in given for key in ("SOLVER.EPOCHS", "SOLVER.MAX_ITER")):
        raise AerodetError(problem)
    logger.warning("%s", problem)


def _settings(
    out: AnyPath, epochs: float | None, weights: AnyPath | None, overrides: Sequence[Any]
) -> list[Any]:
    """Return all that the arguments set, as config overrides."""
    length = ["SOLVER.EPOCHS", epochs, "SOLVER.MAX_ITER", 0, "SOLVER.STEPS", ()] if epochs else []
    start = ["MODEL.WEIGHTS", str(weights)] if weights else []
    return ["OUTPUT_DIR", str(out), *length, *start, *overrides]


def _requested_config(
    model: AnyPath | CfgNode | None,
    weights: AnyPath | None,
    resumed: AnyPath | None,
    overrides: Sequence[Any],
) -> CfgNode | None:
    """Return the config that the arguments specify, or None to choose the default model."""
    if isinstance(model, CfgNode):
        return model.clone()
    if resumed is not None and (cfg := resuming_config(resumed, model, overrides)):
        return cfg
    if model is not None:
        return get_config(model)
    return fine_tuning_config(ModelFile.open(Path(weights))) if weights else None


def _default_model(base: CfgNode, splits: TrainingData, settings: Sequence[Any]) -> CfgNode:
    """Return the config of the model that suits the labels and the device, on `base`'s data."""
    labels, device = Measurements.of(splits.train), base.MODEL.DEVICE
    name = plan.default_model(labels, device, base.PLAN)
    kind = "oriented" if labels.oriented else "horizontal"
    logger.info("For %s labels on %s the model is %s. --model chooses another.", kind, device, name)
    cfg = get_config(name)
    cfg.TEST.UPRIGHT_BOXES = cfg.MODEL.ORIENTED and not labels.oriented
    merge_overrides(cfg, settings)
    cfg.DATASETS = base.DATASETS
    cfg.TEST.HELD_OUT_FROM, cfg.TEST.PROVENANCE = base.TEST.HELD_OUT_FROM, base.TEST.PROVENANCE
    return cfg
