"""A detector in the form that Deepness, the QGIS plug-in, takes: that of a YOLO from Ultralytics.

Input `images`: (1, 3, tile, tile) RGB from 0 to 1. Output `detections`: (1, 4 + K (+ 1), N), the
rows being cx, cy, w, h, each class's score and, if oriented, the angle in radians clockwise.
"""

import json
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor, nn

from aerodet.inference.predictor import Predictor

# The newest that ONNX Runtime 1.17 reads, which is the newest that Deepness installs.
IR_VERSION = 9
# Deepness has no other way than NMS to drop the piece of an object that a tile cuts.
_MAX_IOU = 0.5


class DeepnessNetwork(nn.Module):
    """Wraps a network that gives `boxes` and `scores`.

    Deepness has one confidence threshold. Each class's scores are shifted, as logits, so that its
    own threshold falls on that one.
    """

    def __init__(self, network: nn.Module, predictor: Predictor) -> None:
        super().__init__()
        self.network = network
        thresholds = torch.tensor([*predictor.thresholds().values()])
        odds = (torch.tensor(_threshold(predictor)).logit(1e-6) - thresholds.logit(1e-6)).exp()
        self.odds = nn.Buffer(odds)

    def forward(self, images: Tensor) -> Tensor:
        boxes, scores = self.network(images * 255)
        scores = scores * (scores == scores.amax(-1, keepdim=True))
        scores = scores * self.odds / (scores * self.odds + 1 - scores)
        if boxes.shape[-1] == 5:
            parts = [boxes[..., :4], scores, -torch.deg2rad(boxes[..., 4:])]
        else:
            low, high = boxes[..., :2], boxes[..., 2:]
            parts = [(low + high) / 2, high - low, scores]
        return torch.cat(parts, -1).transpose(1, 2)


def deepness_metadata(predictor: Predictor, size: int) -> dict[str, str]:
    """Return the entries from which Deepness fills in its form."""
    settings = predictor.settings
    values: dict[str, Any] = {
        "model_type": "Detector",
        "det_type": "YOLO_Ultralytics_obb" if settings.oriented else "YOLO_Ultralytics",
        "class_names": dict(enumerate(predictor.classes)),
        "det_conf": _threshold(predictor),
        "det_iou_thresh": min(settings.duplicate_iou, _MAX_IOU),
        "tile_size": size,
        "tiles_overlap": round(100 * settings.overlap / settings.tile),
    }
    if settings.resolution:  # in centimetres per pixel of the model's input
        values["resolution"] = 100 * geometric_mean(settings.resolution) / settings.scale
    return {key: json.dumps(value) for key, value in values.items()}


def _threshold(predictor: Predictor) -> float:
    return median(predictor.thresholds().values())
