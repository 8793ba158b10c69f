"""The trainer of planned runs, which ends with its best model and that model's thresholds."""

import logging
import math
from dataclasses import replace
from typing import Any

from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.utils import comm

from aerodet.checksums import is_unchanged
from aerodet.config import merge_overrides
from aerodet.engine.model_file import ModelFile, save_model
from aerodet.engine.processes import by_main
from aerodet.engine.stock import portable_config
from aerodet.engine.testing import run_evaluator
from aerodet.engine.trainer import Trainer
from aerodet.evaluation.report import Report
from aerodet.inference.predictor import without_duplicates
from aerodet.inference.validation import SplitPredictions, predict_split
from aerodet.outputs import write_output
from aerodet.planning.model_made import chained_error, rests_on_model
from aerodet.planning.thresholds import Calibration, calibrate, duplicate_ious
from aerodet.visualization.learning_curve import save_learning_curve

logger = logging.getLogger(__name__)

# Two models' AP on n labels differ by about this much over the square root of n, by chance alone.
_NOISE = 0.25


class CalibratingTrainer(Trainer):
    """Keeps the best model as model.safetensors, with thresholds fitted to the validation set.

    Attributes:
        calibration: the result, once training has ended.
    """

    calibration: Calibration | None = None
    _calibrated_cfg: CfgNode

    def train(self) -> dict[str, Report]:
        reports = super().train()
        # Only now, since a stopped run resumes under the config that it began with.
        if self.calibration and comm.is_main_process() and is_unchanged(self.folder.config):
            write_output(self.folder.config, portable_config(self._calibrated_cfg).dump())
        return reports

    def _score(self) -> dict[str, Any]:
        evaluator = next(iter(self.evaluators.values()), None)
        if not (evaluator and evaluator.truth.has_objects):
            return super()._score()
        with self._interrupt.suspended():
            predictions = self._predict()
            report, last = predictions.score(), self._steps_done == self.max_iter
            save = not last or self.cfg.TEST.EVAL_PERIOD > 0
            best = by_main(lambda: self._record(report, save))
            if not last:
                return {report.protocol.name: report.metrics()}
            if not best:
                file = ModelFile.open(self.folder.best)
                file.load_into(self.result)
                logger.info("Keeping the model of step %d.", (file.training or {})["steps"])
                predictions = self._predict()
            return self._finish(self._check_larger_tiles(predictions), rests_on_model(report))

    def _save(self) -> None:
        super()._save()
        if self._steps_done == self.max_iter - 1:  # a stop while calibrating costs one step
            self._save_checkpoint()

    def _may_change_after_scoring(self) -> bool:
        return True

    def _predict(self, **settings: Any) -> SplitPredictions:
        evaluator = next(iter(self.evaluators.values()))
        predictor = self.predictor.with_settings(protocol=evaluator.protocol.name, **settings)
        with inference_context(self.result):
            return predict_split(predictor, evaluator.truth, self.progress, comm)

    def _check_larger_tiles(self, larger: SplitPredictions) -> SplitPredictions:
        """Return the predictions in tiles of the training size instead, if they are better."""
        if not larger.predictor.settings.max_tile or "TEST.MAX_TILE" in self.state.get("given", ()):
            return larger
        readers = larger.predictor.reader, larger.predictor.with_settings(max_tile=0).reader
        if all(
            len({len(reader.plan(image.id, image.path)) for reader in readers}) == 1
            for image in larger.truth.images
        ):
            return larger
        plain = self._predict(max_tile=0)
        report = plain.score()
        if _quality(larger.score()) >= _quality(report) - _noise(report):
            return larger
        logger.info("Larger tiles lose held-out accuracy, so the model keeps to its training size.")
        return plain

    def _record(self, report: Report, save: bool) -> bool:
        """Add to the curve, and return whether this is the best model. In a near tie it is."""
        ap50, ap = report.mean("ap50") or 0, report.mean("ap50_95") or 0
        model_made = rests_on_model(report)
        what = "agreement with the model-made labels:" if model_made else "held-out"
        logger.info(
            "Step %d: %s AP50 %.1f, AP50:95 %.1f.", self._steps_done, what, 100 * ap50, 100 * ap
        )
        curve = self.state.setdefault("curve", [])
        curve.append([self._steps_done, ap50, ap])
        save_learning_curve(self.folder.curve, curve)
        score, before = _quality(report), self.folder.best_score()
        # Model-made labels would favour the model that has changed least.
        if (best := model_made or score >= before - _noise(report)) and save:
            training = {"steps": self._steps_done, "score": max(score, before)}
            save_model(self.folder.best, self.result, self.cfg, self.classes, training)
        return best

    def _finish(self, predictions: SplitPredictions, model_made: bool) -> dict[str, Any]:
        """Fit and store the thresholds, and score the model as it is saved."""
        ious = duplicate_ious([tile.objects for tile in self.tiles])
        if "TEST.DUPLICATE_IOU" in self.state.get("given", ()):  # the user has set it
            ious = [self.cfg.TEST.DUPLICATE_IOU]
        fitted = calibrate(predictions.score, ious, self.cfg.TEST.THRESHOLDS)
        if model_made:
            error = chained_error(fitted.count_error, self.state.get("earlier_error", ()))
            fitted = replace(fitted, count_error=error, model_made=True)
        cfg, max_tile = self.cfg.clone(), predictions.predictor.settings.max_tile
        cfg.defrost()
        merge_overrides(cfg, [*fitted.settings(), "TEST.MAX_TILE", max_tile])
        self.calibration, self._calibrated_cfg = fitted, cfg
        by_main(lambda: self._save_calibrated(cfg))

        first, *others = self.evaluators.values()
        first.reset()
        if fitted.is_usable:
            first.thresholds = fitted.thresholds
        for image, window, detections in predictions.tiles if comm.is_main_process() else ():
            first.add(image, window, without_duplicates(detections, fitted.duplicate_iou))
        predictor = self.predictor.with_settings(max_tile=max_tile)
        for evaluator in others:
            run_evaluator(predictor, evaluator, self.progress)
        return first.evaluate()

    def _save_calibrated(self, cfg: CfgNode) -> None:
        save_model(self.folder.model, self.result, cfg, self.classes)
        if self.folder.best.exists():
            training = ModelFile.open(self.folder.best).training
            save_model(self.folder.best, self.result, cfg, self.classes, training)


def _quality(report: Report) -> float:
    return ((report.mean("ap50") or 0) + (report.mean("ap50_95") or 0)) / 2


def _noise(report: Report) -> float:
    return _NOISE / math.sqrt(max(1, sum(row.objects for row in report.classes.values())))
