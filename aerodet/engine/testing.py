"""Scoring a model on a registered data set, through the predictor that users get."""

from collections.abc import Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.data.samplers import InferenceSampler
from detectron2.evaluation import DatasetEvaluator, inference_context
from detectron2.structures import Instances

from aerodet.data.catalog import load_dataset, to_instances
from aerodet.engine.processes import together
from aerodet.engine.run_folder import RunFolder
from aerodet.engine.torch_backend import TorchBackend
from aerodet.errors import AerodetError
from aerodet.evaluation.evaluator import SceneEvaluator
from aerodet.evaluation.report import Report
from aerodet.inference.predictor import Predictor
from aerodet.inference.settings import DEFAULT_THRESHOLD, Settings
from aerodet.inference.validation import tile_detections
from aerodet.progress import Progress, quietly


def training_classes(cfg: CfgNode) -> list[str]:
    """Return the classes of a model that is trained under `cfg`, in the model's order."""
    if not (names := cfg.DATASETS.TRAIN or cfg.DATASETS.TEST):
        raise AerodetError("DATASETS names no data set, so the model's classes are unknown.")
    lists = (MetadataCatalog.get(n).get("thing_classes") or load_dataset(n)[1] for n in names)
    return list(dict.fromkeys(name for classes in lists for name in classes))


def build_evaluator(
    settings: Settings, classes: Sequence[str], dataset: str, output_dir: Path | None = None
) -> SceneEvaluator:
    """Read and check the labels, and return an evaluator that suits a model's settings."""
    return SceneEvaluator(
        dataset,
        classes=classes,
        protocol=settings.protocol,
        merge=settings.merge,
        nms_iou=settings.nms_iou,
        output_dir=output_dir,
        upright=settings.upright,
        heading=settings.heading,
        thresholds=dict(
            zip(classes, settings.thresholds or repeat(DEFAULT_THRESHOLD), strict=False)
        ),
    )


def run_evaluator(
    predictor: Predictor, evaluator: SceneEvaluator, progress: Progress = quietly
) -> dict[str, dict[str, float]]:
    """Predict this process's shard of the evaluator's images and return its metrics."""
    images = evaluator.truth.images
    shard = [images[row] for row in InferenceSampler(len(images))]
    evaluator.reset()
    with together(), inference_context(TorchBackend.of(predictor).model):
        for tile in tile_detections(predictor, shard, progress):
            evaluator.add(*tile)
    return evaluator.evaluate()


def run_any_evaluator(
    predictor: Predictor, evaluator: DatasetEvaluator, dataset: str, progress: Progress = quietly
) -> dict[str, Any]:
    """Like `run_evaluator`. An evaluator without tile support gets merged `instances`."""
    if isinstance(evaluator, SceneEvaluator) and type(evaluator).process is SceneEvaluator.process:
        return run_evaluator(predictor, evaluator, progress)
    records = load_dataset(dataset)[0]
    shard = [records[row] for row in InferenceSampler(len(records))]
    evaluator.reset()
    with inference_context(TorchBackend.of(predictor).model):
        predictions = predictor.predict_many([r["file_name"] for r in shard], 0, progress)
        for record, objects in zip(shard, predictions, strict=True):
            size = record["height"], record["width"]
            kind = predictor.settings.oriented, predictor.settings.heading
            as_labels = to_instances(objects, predictor.classes, size, *kind)
            instances = Instances(
                size,
                pred_boxes=as_labels.gt_boxes,
                scores=torch.tensor(objects.scores).float(),
                pred_classes=as_labels.gt_classes,
            )
            evaluator.process([record], [{"instances": instances}])
    return evaluator.evaluate() or {}


def score_datasets(predictor: Predictor, folder: RunFolder) -> dict[str, Report]:
    """Predict DATASETS.TEST into a run's folder, and return the scores of those with labels."""
    names = TorchBackend.of(predictor).cfg.DATASETS.TEST
    if not names:
        raise AerodetError("DATASETS.TEST names no data set.")
    model = predictor.settings, predictor.classes
    evaluators = [build_evaluator(*model, name, folder.results(name)) for name in names]
    for evaluator in evaluators:
        run_evaluator(predictor, evaluator)
    return {n: part.report for n, part in zip(names, evaluators, strict=True) if part.report}
