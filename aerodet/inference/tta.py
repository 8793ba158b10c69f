"""Test-time augmentation (TTA): predict on a tile's flips and 90° rotations, and fuse the boxes."""

from collections.abc import Callable, Sequence

import numpy as np

from aerodet.geometry.boxes import (
    Floats,
    Indices,
    boxes_to_corners,
    envelopes,
    envelopes_to_corners,
)
from aerodet.geometry.fronts import quarter_turns, with_quarter_turns
from aerodet.geometry.polygons import polygon_iou, touching_pairs
from aerodet.inference.backend import Backend, RawDetections
from aerodet.inference.settings import Settings
from aerodet.scenes.raster import Pixels

# Boxes from two views show one object if their IoU is above this.
_SAME_OBJECT = 0.5


def start_augmented(
    backend: Backend, tiles: Sequence[Pixels], settings: Settings
) -> Callable[[], list[RawDetections]]:
    """Like `Backend.start`, for tiles that are not staged, with each of their views run once."""
    flips = (False, True) if settings.tta_flip else (False,)
    views = [(flip, turns) for flip in flips for turns in range(4)]
    waits = [backend.start([backend.stage(_view(t, *view)) for t in tiles]) for view in views]

    def finish() -> list[RawDetections]:
        fused = []
        for tile, outputs in zip(tiles, zip(*(wait() for wait in waits), strict=True), strict=True):
            restored = [
                _restored(_usable(raw, settings.min_score), *view, *tile.shape[:2])
                for raw, view in zip(outputs, views, strict=True)
            ]
            limit, one_class = settings.max_detections, settings.best_class_only
            fused.append(fuse(restored, limit, one_class, settings.heading))
        return fused

    return finish


def fuse(
    views: Sequence[RawDetections], limit: int, one_class: bool, heading: bool = False
) -> RawDetections:
    """Weighted box fusion: average the boxes that the views give one object, by confidence.

    The fused confidence is the mean over all views, so a view that misses the object counts as 0.
    With `one_class`, views that disagree on an object's class vote, instead of giving a box each.
    With `heading`, they vote on its front too.
    """
    boxes, scores, classes = (np.concatenate(column) for column in zip(*views, strict=True))
    source = np.repeat(np.arange(len(views)), [len(view.scores) for view in views])
    order = np.argsort(-scores, kind="stable")
    boxes, scores, classes, source = boxes[order], scores[order], classes[order], source[order]
    if not len(scores):
        return RawDetections(boxes, scores, classes)

    leaders = _leaders(boxes, source, np.zeros_like(classes) if one_class else classes)
    _, cluster = np.unique(leaders, return_inverse=True)
    votes = np.zeros((cluster.max() + 1, classes.max() + 1))
    np.add.at(votes, (cluster, classes), scores)
    weights = scores / votes.sum(1)[cluster]
    means = np.zeros((len(votes), boxes.shape[1]))
    if boxes.shape[1] == 5:  # to be averaged, angles must lie within 45° of the leader's
        turns = quarter_turns(boxes[:, 4], boxes[leaders, 4])
        boxes = with_quarter_turns(boxes, turns)
    np.add.at(means, cluster, weights[:, None] * boxes)
    if heading:
        fronts = np.zeros((len(votes), 4))
        np.add.at(fronts, (cluster, -turns % 4), scores)
        means = with_quarter_turns(means, fronts.argmax(1))
    confidence = votes.max(1) / len(views)
    best = np.argsort(-confidence, kind="stable")[:limit]
    return RawDetections(means[best], confidence[best], votes.argmax(1)[best])


def _leaders(boxes: Floats, source: Indices, groups: Indices) -> Indices:
    """Return each box's leader: the best box of its cluster. A cluster has one box per view."""
    corners = (boxes_to_corners if boxes.shape[1] == 5 else envelopes_to_corners)(boxes)
    first, second = touching_pairs(corners, corners, (groups, groups))
    wanted = (first < second) & (source[first] != source[second])
    first, second = first[wanted], second[wanted]
    close = polygon_iou(corners[first], corners[second]) > _SAME_OBJECT
    leaders, view_of, filled = list(range(len(boxes))), source.tolist(), set()
    for a, b in sorted(zip(first[close].tolist(), second[close].tolist(), strict=True)):
        if leaders[a] == a and leaders[b] == b and (a, view_of[b]) not in filled:
            leaders[b] = a
            filled.add((a, view_of[b]))
    return np.array(leaders)


def _view(tile: Pixels, flip: bool, turns: int) -> Pixels:
    """Mirror left to right, then rotate counter-clockwise by `turns` times 90°."""
    return np.ascontiguousarray(np.rot90(tile[:, ::-1] if flip else tile, turns))


def _usable(raw: RawDetections, min_score: float) -> RawDetections:
    kept = (raw.scores > max(min_score, 0)) & np.isfinite(raw.boxes).all(1)
    return RawDetections(raw.boxes[kept], raw.scores[kept], raw.classes[kept])


def _restored(raw: RawDetections, flip: bool, turns: int, height: int, width: int) -> RawDetections:
    """Map a view's detections back to the tile of this height and width."""

    def back(points: Floats) -> Floats:
        x, y = points[..., 0], points[..., 1]
        x, y = [(x, y), (width - y, x), (width - x, height - y), (y, height - x)][turns]
        return np.stack([width - x if flip else x, y], -1)

    if (boxes := np.asarray(raw.boxes, np.float64)).shape[1] == 4:
        return raw._replace(boxes=envelopes(back(envelopes_to_corners(boxes))))
    degrees = (boxes[:, 4:] - 90 * turns) * (-1 if flip else 1)
    return raw._replace(boxes=np.hstack([back(boxes[:, :2]), boxes[:, 2:4], degrees]))
