"""Checking a raster's unlabelled area during training: see `aerodet.planning.coverage`."""

import logging
from collections import defaultdict

import numpy as np
import shapely
from detectron2.engine import HookBase
from detectron2.evaluation import inference_context
from detectron2.utils import comm

from aerodet.engine.datasets import register_splits
from aerodet.engine.processes import by_main
from aerodet.geometry.regions import centred_in
from aerodet.inference.validation import predict_split
from aerodet.planning import coverage
from aerodet.planning.training_data import Background, TrainingData
from aerodet.planning.validation import HELD_OUT_SHARE

logger = logging.getLogger(__name__)

# By this fraction of the run the model knows the objects, and has time left to learn the
# background.
_SURVEY_AT = 0.4


class Survey(HookBase):
    """Adds the imagery outside the presumed areas to the data, if the model finds it empty.

    The trainer's `state["background"]` keeps the outcome, so that a resumed run has the same data.
    """

    def __init__(self, data: TrainingData) -> None:
        self.data = data

    def before_step(self) -> None:
        trainer = self.trainer
        if trainer.iter != int(_SURVEY_AT * trainer.max_iter):
            return
        with inference_context(trainer.result):
            trainer.state["background"] = background = by_main(self._find_background)
        if background:
            (cfg := trainer.cfg).defrost()
            name = cfg.DATASETS.TRAIN[0].removesuffix("/train")
            register_splits(cfg, name, self.data.with_background(background))
            cfg.freeze()
            trainer.reload_data()
            if comm.is_main_process():  # its score was on other validation data
                trainer.folder.best.unlink(missing_ok=True)

    def _find_background(self) -> Background:
        predictor, images = self.trainer.predictor, self.data.presumed
        matcher = predict_split(predictor, self.data.val or self.data.train).score().matcher
        hits = matcher.detections.scores[matcher.match(0.5).hit]
        if 2 * len(hits) < len(matcher.truth) or not len(hits):
            logger.info(
                "The model is too weak to judge the area away from the labels, so that area "
                "is not trained on."
            )
            return {}
        settings, typical = predictor.settings, float(np.quantile(hits, 1 - coverage.CLEAR_SHARE))
        windows = coverage.windows_outside(images, round(settings.tile / settings.scale))
        parts: dict[str, dict[str, list]] = {"train": defaultdict(list), "val": defaultdict(list)}
        confident, random = 0, np.random.default_rng(0)
        for number, image in enumerate(images):
            # A detection that a corrected map lacks was deleted from it, so it is background.
            corrected = 2 * image.objects.model_made.sum() > len(image.objects)
            image_windows = [window for owner, window in windows if owner == number]
            predictions = predictor.predict_windows(image.path, image_windows, typical)
            for window, detections in zip(image_windows, predictions, strict=True):
                detections = detections[~centred_in(detections.corners, image.area)]
                confident += len(detections)
                held_out = self.data.recorded and random.random() < HELD_OUT_SHARE
                # In held-out areas they are kept, and count as false positives.
                area = coverage.background(
                    window, image.area, detections[:0] if held_out or corrected else detections
                )
                parts["val" if held_out else "train"][image.id].append(area)
        labels = sum(len(image.objects) for image in images)
        if coverage.is_unlabelled(confident, labels):
            logger.info(
                "The model finds %d clear objects away from the labels. So the imagery is taken "
                "as partly labelled, and only the area around the labels is trained on.",
                confident,
            )
            return {}
        logger.info(
            "Away from the %d labels the model finds %s clear objects. So the imagery is taken as "
            "fully labelled, and its empty area is added as background.",
            *(labels, f"only {confident}" if confident else "no"),
        )
        return {
            split: {name: shapely.to_wkt(shapely.union_all(a), -1) for name, a in areas.items()}
            for split, areas in parts.items()
        }
