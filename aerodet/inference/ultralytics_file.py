"""YOLO detect and OBB models that Ultralytics exported to ONNX.

The input is RGB from 0 to 1. An angle is in radians, clockwise on screen. With K classes, the one
output is, for each image:

| Export | Shape | Content |
|---|---|---|
| Plain | 4 + K (+ 1), anchors | cx, cy, w, h, each class's score (, angle) |
| NMS-free or with NMS, detect | detections, 6 | x0, y0, x1, y1, score, class |
| NMS-free or with NMS, OBB | detections, 7 | cx, cy, w, h, score, class, angle |
"""

import ast
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aerodet.errors import AerodetError
from aerodet.geometry.boxes import Floats, Indices, boxes_to_corners
from aerodet.geometry.nms import polygon_nms
from aerodet.geometry.polygons import touching_pairs
from aerodet.inference.backend import RawDetections
from aerodet.inference.onnx_backend import Network, OnnxBackend, unknown_model
from aerodet.inference.settings import Settings

# The default of Ultralytics' own prediction.
_NMS_IOU = 0.7
_NO_LIMIT = 1_000_000


def describe(network: Network) -> tuple[Settings, list[str]]:
    """Return the settings and the classes that an export's metadata implies."""
    metadata = network.metadata
    if (task := metadata["task"]) not in ("detect", "obb"):
        raise AerodetError(
            f"is a model for the task '{task[:30]}'. Only detect and obb can be run."
        )
    if "rtdetr" in f"{metadata.get('head')}{metadata.get('description')}".lower().replace("-", ""):
        raise AerodetError("is an RT-DETR model. Of Ultralytics' models, only YOLO can be run.")
    if network.channels not in (3, None):
        raise AerodetError(f"takes {network.channels} channels. Only RGB models can be run.")
    names = ast.literal_eval(metadata["names"])
    tile = min(map(int, ast.literal_eval(metadata["imgsz"])))
    limit = _NO_LIMIT
    if _is_final(network):
        rows = network.session.get_outputs()[0].shape[1]
        limit = rows if isinstance(rows, int) else int(_arguments(network).get("max_det", 300))
    # The model's own NMS, or its lack of one, has already decided what a duplicate is.
    settings = Settings(
        tile=tile,
        overlap=tile // 5,
        oriented=task == "obb",
        queries=limit,
        max_detections=limit,
        duplicate_iou=1.0,
    )
    return settings, [str(names[number]) for number in range(len(names))]


def _arguments(network: Network) -> dict[str, Any]:
    return dict(ast.literal_eval(network.metadata.get("args", "{}")))


def _is_final(network: Network) -> bool:
    """Whether the output is a list of detections. Older files show that by its shape alone."""
    columns = network.session.get_outputs()[0].shape[-1]
    stated = _arguments(network).get("nms") or network.metadata.get("end2end") == "True"
    return bool(stated) or columns == 6 + (network.metadata["task"] == "obb")


class YoloBackend(OnnxBackend):
    padding, white = (114, 114, 114), 1

    def __init__(self, network: Network, settings: Settings, class_count: int) -> None:
        super().__init__(network, settings, class_count)
        self.stride = max(32, int(network.metadata.get("stride", 32)))
        self._final, self._oriented = _is_final(network), network.metadata["task"] == "obb"
        if _arguments(network).get("nms"):
            # The graph's loop over the batch is unrolled, even if the batch size is dynamic.
            exported_batch = int(network.metadata.get("batch", 1))
            network.batch = network.batch or exported_batch

    def decode(self, *outputs: NDArray) -> RawDetections:
        output = np.asarray(outputs[0], float)
        rows = output if self._final else output.T
        if rows.shape[1:] != (4 + (2 if self._final else self.class_count) + self._oriented,):
            raise unknown_model(self.network.path)
        scores = rows[:, 4] if self._final else output[4 : 4 + self.class_count].max(0)
        kept = np.flatnonzero((scores > 0) & (scores >= self.settings.min_score))
        kept = kept[np.isfinite(rows[kept]).all(1)]
        kept = kept[np.argsort(-scores[kept], kind="stable")]
        rows, scores = rows[kept], scores[kept]
        classes = (
            rows[:, 5].astype(int) if self._final else rows[:, 4:][:, : self.class_count].argmax(1)
        )
        if ((classes < 0) | (classes >= self.class_count)).any():
            raise unknown_model(self.network.path)
        boxes = rows[:, :4]
        if self._oriented or not self._final:
            angles = -np.degrees(rows[:, -1]) if self._oriented else np.zeros(len(rows))
            boxes = np.column_stack([boxes, angles])
        if not self._final:
            if self._oriented:
                kept = _probiou_nms(boxes, classes)
            else:
                kept = polygon_nms(boxes_to_corners(boxes), scores, _NMS_IOU, classes)
            boxes, scores, classes = boxes[kept], scores[kept], classes[kept]
        limit = self.settings.max_detections
        return RawDetections(boxes[:limit], scores[:limit], classes[:limit])


def _probiou_nms(boxes: Floats, classes: Indices) -> Indices:
    """Drop each box that is too similar to an earlier one of its class, even a dropped one.

    This is Fast NMS with ProbIoU, the rule that these models are tuned for. ProbIoU takes a box as
    the Gaussian of the same mean and covariance, and is 1 minus the Hellinger distance of two.
    """
    corners = boxes_to_corners(boxes)
    i, j = touching_pairs(corners, corners, (classes, classes))
    i, j = i[i < j], j[i < j]
    u, v = corners[:, 1] - corners[:, 0], corners[:, 3] - corners[:, 0]
    xx, yy = ((u**2 + v**2) / 12).T
    xy = (u.prod(1) + v.prod(1)) / 12
    spread = np.abs(boxes[:, 2] * boxes[:, 3]) / 12  # the square root of the determinant
    a, b, c = ((part[i] + part[j]) / 2 for part in (xx, yy, xy))
    dx, dy = boxes[i, 0] - boxes[j, 0], boxes[i, 1] - boxes[j, 1]
    determinant = np.maximum(a * b - c**2, 1e-12)
    mahalanobis = (b * dx**2 - 2 * c * dx * dy + a * dy**2) / determinant
    bhattacharyya = np.exp(-mahalanobis / 8) * np.sqrt(spread[i] * spread[j] / determinant)
    return np.delete(np.arange(len(boxes)), j[1 - bhattacharyya <= (1 - _NMS_IOU) ** 2])
