"""Scoring a model on a registered data set, through the predictor that users get."""

from pathlib import Path

from detectron2.data.samplers import InferenceSampler
from detectron2.evaluation import inference_context

from aerodet.engine.run_folder import RunFolder
from aerodet.errors import AerodetError
from aerodet.evaluation.evaluator import SceneEvaluator
from aerodet.evaluation.report import Report
from aerodet.inference.predictor import Predictor
from aerodet.progress import Progress, quietly


def build_evaluator(
    predictor: Predictor, dataset: str, iou: float | None = None, output_dir: Path | None = None
) -> SceneEvaluator:
    """Read and check the labels, and return an evaluator that suits the predictor's config."""
    cfg = predictor.cfg
    return SceneEvaluator(
        dataset,
        classes=predictor.classes,
        protocol=cfg.TEST.PROTOCOL,
        iou=iou,
        merge=cfg.TILES.MERGE,
        nms_iou=cfg.TILES.NMS_IOU,
        output_dir=output_dir,
        upright=not cfg.MODEL.ORIENTED,
    )


def run_evaluator(
    predictor: Predictor, evaluator: SceneEvaluator, progress: Progress = quietly
) -> dict[str, dict[str, float]]:
    """Predict this process's share of the evaluator's images and return its metrics."""
    records = [evaluator.records[row] for row in InferenceSampler(len(evaluator.records))]
    images = [(record["image_id"], record["file_name"]) for record in records]
    evaluator.reset()
    with inference_context(predictor.model):
        for result in predictor.look(images, 0, progress):
            for window, found in result.parts:
                evaluator.add(result.image_id, window, found)
    return evaluator.evaluate()


def score_datasets(predictor: Predictor, folder: RunFolder) -> dict[str, Report]:
    """Predict DATASETS.TEST into a run's folder, and return the scores of those with labels."""
    names = predictor.cfg.DATASETS.TEST
    if not names:
        raise AerodetError("DATASETS.TEST names no data set.")
    evaluators = [build_evaluator(predictor, n, output_dir=folder.results(n)) for n in names]
    for evaluator in evaluators:
        run_evaluator(predictor, evaluator)
    return {n: part.report for n, part in zip(names, evaluators, strict=True) if part.report}
