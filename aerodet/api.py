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
from aerodet.data.benchmarks import BENCHMARKS
from aerodet.data.catalog import register
from aerodet.data.holdout import fingerprint, hold_out
from aerodet.engine.devices import model_from_file
from aerodet.engine.model_file import ModelFile
from aerodet.engine.testing import build_evaluator, run_evaluator
from aerodet.errors import AerodetError
from aerodet.evaluation.report import Report
from aerodet.formats.records import collect_images
from aerodet.inference.job import Outcome, predict_files
from aerodet.inference.predictor import Predictor
from aerodet.model_zoo import (
    MODELS,  # noqa: F401  (users list the names from here)
    AnyPath,
    default_config,  # noqa: F401
    get_config,  # noqa: F401
    saved_config,
)
from aerodet.progress import Progress, quietly
from aerodet.training import is_registered, label_kind, train, use_folder  # noqa: F401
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
    if not is_registered(data):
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
