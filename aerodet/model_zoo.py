"""From a model's name, a YAML file or a model file to a config, and on to a predictor."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, get_cfg

from aerodet.config import CONFIGS, flatten, merge_file, merge_overrides, set_key
from aerodet.engine.devices import model_from_file
from aerodet.engine.model_file import ModelFile
from aerodet.engine.run_folder import RunFolder
from aerodet.engine.torch_backend import build_predictor
from aerodet.errors import AerodetError
from aerodet.inference.predictor import Predictor
from igoformer import add_igoformer_config
from qodetr import add_qodetr_config

AnyPath = str | PathLike[str]

MODELS = {
    "igoformer": "igoformer/r50.yaml",
    "igoformer-plus": "igoformer/plus.yaml",
    "igoformer-small": "igoformer/small.yaml",
    "igoformer-tiny": "igoformer/tiny.yaml",
    "qodetr": "qodetr/r50.yaml",
    "qodetr-plus": "qodetr/plus.yaml",
    "qodetr-small": "qodetr/small.yaml",
}


def default_config() -> CfgNode:
    """Return Detectron2's config with the keys of aerodet and its models."""
    cfg = get_cfg()
    add_igoformer_config(cfg)
    add_qodetr_config(cfg)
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
    """Build the model that `cfg` describes, with a model file's weights and classes."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.WEIGHTS, cfg.MODEL.NUM_CLASSES = str(file.path), len(file.classes)
    cfg.freeze()
    return build_predictor(cfg, model_from_file(cfg, file, file.classes).eval(), file.classes)


def fine_tuning_config(file: ModelFile) -> CfgNode:
    """Return a model file's config, without what training filled in from its data."""
    cfg, fresh = saved_config(file), default_config().SOLVER
    cfg.INPUT.RESOLUTION = cfg.TEST.THRESHOLDS = cfg.TEST.COUNT_ERROR = ()
    for key in "MAX_ITER", "STEPS", "WARMUP_ITERS":
        cfg.SOLVER[key] = fresh[key]
    return cfg


def resuming_config(out: AnyPath, name: AnyPath | None, overrides: Sequence[Any]) -> CfgNode | None:
    """Return the config that the run in `out` began with, though its recipe may have changed.

    Return None if no run is stopped there, or if `name` is a config file, which stands as it is.
    If `name` is another model than the run's, return its config, for the trainer to refuse.
    """
    path = RunFolder(Path(out)).checkpoint
    if not path.exists() or (name is not None and name not in MODELS):
        return None
    checkpoint = ModelFile.open(path)
    cfg, training = saved_config(checkpoint), checkpoint.training or {}
    named = get_config(name, overrides) if name else cfg
    # The first checkpoints do not name their recipe, and none of them had a `-plus` one.
    if cfg.RECIPE:
        same = cfg.RECIPE == named.RECIPE
    else:
        networks = {(c.MODEL.META_ARCHITECTURE, c.MODEL.TIMM.NAME) for c in (cfg, named)}
        same = len(networks) == 1 and not named.RECIPE.endswith("-plus")
    cfg.SOLVER.IMS_PER_PASS = training.get("pass", named.SOLVER.IMS_PER_PASS)
    return cfg if same else named
