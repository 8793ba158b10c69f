"""From a model's name, a YAML file or a model file to a config, and on to a predictor."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, get_cfg

import igoformer  # noqa: F401  (each detector registers itself)
import qodetr  # noqa: F401
from aerodet.config import CONFIGS, flatten, merge_file, merge_overrides, set_key
from aerodet.engine.devices import build_model
from aerodet.engine.model_file import ModelFile
from aerodet.engine.run_folder import RunFolder
from aerodet.engine.stock import (
    restore_stock_defaults,
    set_channel_count,
    set_class_count,
    with_aerodet_keys,
)
from aerodet.engine.testing import training_classes
from aerodet.engine.torch_backend import build_predictor
from aerodet.errors import AerodetError
from aerodet.inference.predictor import Predictor
from aerodet.registry import DETECTORS, MODELS

AnyPath = str | PathLike[str]


def default_config() -> CfgNode:
    """Return Detectron2's config with the keys of aerodet and of every registered detector."""
    cfg = get_cfg()
    for add_config in DETECTORS.values():
        add_config(cfg)
    return cfg


def get_config(model: AnyPath, overrides: Sequence[Any] = ()) -> CfgNode:
    """Return the config of a model name or a YAML file, with `KEY, VALUE, ...` overrides."""
    shipped = CONFIGS / MODELS.get(str(model), str(model))
    path = Path(model) if Path(model).is_file() and model not in MODELS else shipped
    if not path.is_file():
        raise AerodetError(f"'{model}' is neither a YAML file nor one of: {', '.join(MODELS)}.")
    cfg = default_config()
    merge_file(cfg, path)
    cfg.RECIPE = str(model) if model in MODELS else cfg.RECIPE
    merge_overrides(cfg, overrides)
    return cfg


def saved_config(file: ModelFile) -> CfgNode:
    """Return a model file's config. Keys that are newer than the file keep their defaults."""
    if not file.config:
        raise AerodetError(
            f"{file.path} holds weights but no config. Name the model too: train with --model, or "
            "score with tools/train_net.py --eval-only. `aerodet export` writes a .pth with both."
        )
    cfg = default_config()
    known = dict(flatten(cfg))
    for key, value in file.config.items():
        if key in known:
            set_key(cfg, key, value)
        else:  # a key that the user's own extension added
            *parents, leaf = key.split(".")
            node = cfg
            for parent in parents:
                node = node.setdefault(parent, CfgNode())
            node[leaf] = value
    return cfg


def load_model_file(path: Path, device: str | None, overrides: Sequence[Any]) -> Predictor:
    """Return the predictor of a model file or a run folder."""
    file = ModelFile.open(path)
    cfg = saved_config(file)
    merge_overrides(cfg, [*(["MODEL.DEVICE", str(device)] if device else []), *overrides])
    return load_weights(cfg, file)


def load_weights(cfg: CfgNode, file: ModelFile) -> Predictor:
    """Build the model that `cfg` describes, with a model file's weights and classes.

    A checkpoint from Detectron2 names no classes, so it is taken to have those of the data sets.
    """
    cfg = with_aerodet_keys(cfg)
    cfg.MODEL.WEIGHTS = str(file.path)
    restore_stock_defaults(cfg, file.config)
    set_channel_count(cfg, file.config.get("INPUT.BANDS", cfg.INPUT.BANDS))
    classes = file.classes or training_classes(cfg)
    set_class_count(cfg, len(classes))
    cfg.freeze()
    file.load_into(model := build_model(cfg))
    return build_predictor(cfg, model.eval(), classes)


def fine_tuning_config(file: ModelFile) -> CfgNode:
    """Return a model file's config, without what training filled in from its data."""
    cfg, fresh = saved_config(file), default_config().SOLVER
    cfg.INPUT.RESOLUTION = cfg.TEST.THRESHOLDS = cfg.TEST.COUNT_ERROR = ()
    for key in "MAX_ITER", "STEPS", "WARMUP_ITERS":
        cfg.SOLVER[key] = fresh[key]
    return cfg


def resuming_config(out: AnyPath, name: AnyPath | None, overrides: Sequence[Any]) -> CfgNode | None:
    """Return the config that the run in `out` began with, though its recipe may have changed.

    Return None if no run is stopped there, or if `name` is a config file, which is used as it is.
    If `name` is another model than the run's, return its config, for the trainer to refuse.
    """
    path = RunFolder(Path(out)).checkpoint
    if not path.exists() or (name is not None and name not in MODELS):
        return None
    checkpoint = ModelFile.open(path)
    cfg = saved_config(checkpoint)
    cfg.SOLVER.IMS_PER_PASS = (checkpoint.training or {}).get("pass", 0)
    return cfg if name is None or name == cfg.RECIPE else get_config(name, overrides)
