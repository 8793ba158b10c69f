"""Scoring a model on a registered data set, through the predictor that users get."""

from pathlib import Path

from detectron2.data.samplers import InferenceSampler
from detectron2.evaluation import inference_context

from aerodet.engine.run_folder import RunFolder
from aerodet.engine.torch_backend import TorchBackend
from aerodet.errors import AerodetError
from aerodet.evaluation.evaluator import SceneEvaluator
from aerodet.evaluation.report import Report
from aerodet.inference.predictor import Predictor
from aerodet.inference.validation import tile_detections
from aerodet.progress import Progress, quietly


def build_evaluator(
    predictor: Predictor, dataset: str, iou: float | None = None, output_dir: Path | None = None
) -> SceneEvaluator:
    """Read and check the labels, and return an evaluator that suits the predictor's settings."""
    settings = predictor.settings
    return SceneEvaluator(
        dataset,
        classes=predictor.classes,
        protocol=settings.protocol,
        iou=iou,
        merge=settings.merge,
        nms_iou=settings.nms_iou,
        output_dir=output_dir,
        upright=not settings.oriented,
        thresholds=predictor.thresholds(),
    )


def run_evaluator(
    predictor: Predictor, evaluator: SceneEvaluator, progress: Progress = quietly
) -> dict[str, dict[str, float]]:
    """Predict this process's share of the evaluator's images and return its metrics."""
    images = evaluator.truth.images
    share = [images[row] for row in InferenceSampler(len(images))]
    evaluator.reset()
    with inference_context(TorchBackend.of(predictor).model):
        for tile in tile_detections(predictor, share, progress):
            evaluator.add(*tile)
    return evaluator.evaluate()


def score_datasets(predictor: Predictor, folder: RunFolder) -> dict[str, Report]:
    """Predict DATASETS.TEST into a run's folder, and return the scores of those with labels."""
    names = TorchBackend.of(predictor).cfg.DATASETS.TEST
    if not names:
        raise AerodetError("DATASETS.TEST names no data set.")
    evaluators = [build_evaluator(predictor, n, output_dir=folder.results(n)) for n in names]
    for evaluator in evaluators:
        run_evaluator(predictor, evaluator)
    return {n: part.report for n, part in zip(names, evaluators, strict=True) if part.report}
