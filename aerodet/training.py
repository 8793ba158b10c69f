"""From a folder of labelled images to a trained model."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from aerodet.config import merge_overrides
from aerodet.data import layouts
from aerodet.data.benchmarks import get_benchmark
from aerodet.data.catalog import has_angles, register
from aerodet.data.holdout import fingerprint
from aerodet.engine.model_file import ModelFile
from aerodet.engine.trainer import Trainer
from aerodet.evaluation.report import Report
from aerodet.formats.sources import HORIZONTAL, ORIENTED
from aerodet.model_zoo import (
    AnyPath,
    best_model,
    default_config,
    fine_tuning_config,
    get_config,
    resuming_config,
)
from aerodet.progress import Progress, quietly

logger = logging.getLogger(__name__)


def train(
    data: AnyPath,
    out: AnyPath,
    model: AnyPath | CfgNode | None = None,
    *,
    epochs: float | None = None,
    weights: AnyPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    overrides: Sequence[Any] = (),
    format: str | None = None,
    progress: Progress = quietly,
) -> Report | None:
    """Train on a folder or a registered data set, and leave `out/model.safetensors`.

    Return the score on the validation split, if there is one. Without `model`, train the one in
    `weights`, or else the one that suits the labels and the device.
    """
    settings: list[Any] = ["OUTPUT_DIR", str(out)]
    settings += (
        ["SOLVER.EPOCHS", epochs, "SOLVER.MAX_ITER", 0, "SOLVER.STEPS", ()] if epochs else []
    )
    settings += ["MODEL.WEIGHTS", str(weights)] if weights else []
    cfg = _asked_config(model, weights, out if resume else None, overrides)
    asked, cfg = cfg is not None, cfg or default_config()
    merge_overrides(cfg, [*settings, *overrides])
    if is_registered(data):
        cfg.DATASETS.TRAIN = (str(data),)
        benchmark = get_benchmark(data)
        if benchmark and benchmark.scored_on and "DATASETS.TEST" not in overrides:
            cfg.DATASETS.TEST = (benchmark.scored_on,)
    else:
        use_folder(cfg, Path(data), format)
    if not asked:
        name = best_model(has_angles(cfg.DATASETS.TRAIN[0]), cfg.MODEL.DEVICE)
        found, cfg = cfg, get_config(name, [*settings, *overrides])
        cfg.DATASETS, cfg.TEST.HELD_OUT_FROM = found.DATASETS, found.TEST.HELD_OUT_FROM
    reports = Trainer(cfg, resume=resume, overwrite=overwrite, progress=progress).train()
    return next(iter(reports.values()), None)


def is_registered(data: AnyPath) -> bool:
    """Whether `data` names a data set in the catalog. A path of the same name comes first."""
    return str(data) in DatasetCatalog and not Path(data).exists()


def _asked_config(
    model: AnyPath | CfgNode | None,
    weights: AnyPath | None,
    resumed: AnyPath | None,
    overrides: Sequence[Any],
) -> CfgNode | None:
    """Return the config that the arguments settle, or None if the choice is left to us."""
    if isinstance(model, CfgNode):
        return model.clone()
    if resumed is not None and (cfg := resuming_config(resumed, model, overrides)):
        return cfg
    if model is not None:
        return get_config(model)
    return fine_tuning_config(ModelFile.open(Path(weights))) if weights else None


def label_kind(cfg: CfgNode) -> str:
    """Return the kind of label that suits a model."""
    return ORIENTED if cfg.MODEL.ORIENTED else HORIZONTAL


def use_folder(cfg: CfgNode, folder: Path, format: str | None = None) -> None:
    """Register a folder's splits and make them the config's DATASETS.TRAIN and TEST."""
    train, val = layouts.training_splits(folder, kind=label_kind(cfg), format=format)
    name = folder.resolve().name
    register(f"{name}/train", lambda: train)
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (f"{name}/train",), ()
    if val:
        register(f"{name}/val", lambda: val)
        cfg.DATASETS.TEST = (f"{name}/val",)
    cfg.TEST.HELD_OUT_FROM = fingerprint(train.images + val.images) if val else ""
