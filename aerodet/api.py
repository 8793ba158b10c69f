"""The Python interface: takes paths and names, and passes configs and data to the engine."""

import logging
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from aerodet.config import merge_overrides
from aerodet.data import layouts
from aerodet.data.benchmarks import BENCHMARKS, get_benchmark
from aerodet.data.catalog import has_angles, register
from aerodet.data.holdout import fingerprint, hold_out
from aerodet.engine.devices import model_from_file
from aerodet.engine.job import Outcome, predict_files
from aerodet.engine.model_file import ModelFile
from aerodet.engine.predictor import Predictor, Progress, quietly
from aerodet.engine.testing import build_evaluator, run_evaluator
from aerodet.engine.trainer import Trainer
from aerodet.errors import AerodetError
from aerodet.evaluation.report import Report
from aerodet.formats.records import collect_images
from aerodet.formats.sources import HORIZONTAL, ORIENTED
from aerodet.recipes import (
    MODELS,  # noqa: F401  (users list the names from here)
    AnyPath,
    best_model,
    default_config,
    fine_tuning_config,
    get_config,
    resuming_config,
    saved_config,
)
from aerodet.visualization.insides import ModelView
from igoformer.figures import igoformer_figures
from qodetr.figures import qodetr_figures

logger = logging.getLogger(__name__)

for _benchmark in BENCHMARKS.values():
    if _benchmark.name not in DatasetCatalog:  # a user's own set of that name stays
        register(_benchmark.name, _benchmark.read, protocol=_benchmark.protocol)


def load(path: AnyPath, device: str | None = None, overrides: Sequence[Any] = ()) -> Predictor:
    """Open a model file, on the best device present unless one is given."""
    file = ModelFile.open(Path(path))
    cfg = saved_config(file)
    merge_overrides(cfg, [*(["MODEL.DEVICE", str(device)] if device else []), *overrides])
    return load_weights(cfg, file)


def load_weights(cfg: CfgNode, file: ModelFile) -> Predictor:
    """Build the model that `cfg` describes, with a model file's weights and classes."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.WEIGHTS, cfg.MODEL.NUM_CLASSES = str(file.path), len(file.classes)
    cfg.freeze()
    return Predictor(cfg, model_from_file(cfg, file, file.classes).eval(), file.classes)


def predict(
    predictor: Predictor,
    inputs: AnyPath | Iterable[AnyPath],
    out: AnyPath,
    *,
    min_score: float | None = None,
    progress: Progress = quietly,
) -> Outcome | None:
    """Write the objects in images, or folders of them, in the format that `out` names."""
    paths = [inputs] if isinstance(inputs, str | PathLike) else inputs
    images = collect_images([Path(path) for path in paths])
    return predict_files(predictor, images, Path(out), min_score, progress)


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
    if _is_registered(data):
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


def _is_registered(data: AnyPath) -> bool:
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


def evaluate(
    predictor: Predictor,
    data: AnyPath,
    *,
    iou: float | None = None,
    format: str | None = None,
    names: str | None = None,
    scene_labels: AnyPath | None = None,
    progress: Progress = quietly,
) -> Report:
    """Score a model on a folder or a registered data set, under its config's TEST.PROTOCOL.

    `names` declares the images as patches cut by `devkit` or `mmrotate` from the scenes that
    `scene_labels` describes.
    """
    name = str(data)
    if not _is_registered(data):
        split = layouts.scoring_split(
            Path(data), predictor.classes, kind=label_kind(predictor.cfg), format=format
        )
        if fingerprint(split.images) == predictor.cfg.TEST.HELD_OUT_FROM:
            logger.info("The model was trained on this folder, so only its val scenes are scored.")
            split = hold_out(split)[1] or split
        name = str(Path(data).resolve())
        register(name, lambda: split)
    if names:
        MetadataCatalog.get(name).set(patch_names=names, scene_labels=scene_labels)
    evaluator = build_evaluator(predictor, name, iou)
    if any(evaluator.labels.values()):
        run_evaluator(predictor, evaluator, progress)
    if evaluator.report is None:
        raise AerodetError(f"{data} has no labelled objects to score against.")
    return evaluator.report


def view(predictor: Predictor, title: str = "model", figures: Sequence[str] = ()) -> ModelView:
    """Return what draws a model's detections and insides: the named figures, or all that suit."""
    offered = igoformer_figures(predictor.model) | qodetr_figures(predictor.model)
    return ModelView(predictor, title, offered, figures)
