"""Test-time augmentation, on a back end that measures what it is shown."""

import cv2
import numpy as np
import pytest
from pytest import approx

from aerodet.geometry.boxes import boxes_to_corners, corners_to_boxes, envelopes
from aerodet.inference.backend import Backend, RawDetections
from aerodet.inference.predictor import Predictor
from aerodet.inference.settings import Settings
from aerodet.inference.tta import fuse

BOXES = np.array([[50.0, 40, 50, 14, 25], [150, 70, 40, 20, -70]])


class Biased(Backend):
    """Boxes each bright region, always two pixels too far to the right."""

    def __init__(self, oriented):
        self.oriented, self.seen = oriented, set()

    def start(self, tiles):
        self.seen |= {tile.tobytes() for tile in tiles}
        return lambda: [self.detect(tile) for tile in tiles]

    def detect(self, tile):
        outlines, _ = cv2.findContours(tile[..., 0].copy(), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        corners = np.array([cv2.boxPoints(cv2.minAreaRect(o)) for o in outlines]) + np.array(
            [2.5, 0.5]
        )
        boxes = corners_to_boxes(corners) if self.oriented else envelopes(corners)
        return RawDetections(boxes, np.full(len(boxes), 0.8), np.zeros(len(boxes), int))


@pytest.mark.parametrize(("oriented", "flip"), [(True, True), (False, True), (True, False)])
def test_the_views_cancel_a_bias(oriented, flip):
    image, truth = np.zeros((120, 200, 3), np.uint8), boxes_to_corners(BOXES)
    cv2.fillPoly(image, ((truth - 0.5) * 16).round().astype(np.int32), (255,) * 3, shift=4)
    settings, backend = Settings(oriented=oriented), Biased(oriented)
    plain = Predictor(backend, settings, ["a"]).predict(image)
    on = settings.with_overrides(["TEST.AUG.ENABLED", "true", "TEST.AUG.FLIP", flip])
    fused = Predictor(backend, on, ["a"]).predict(image)
    plain, fused = (found[np.argsort(found.boxes[:, 0])] for found in (plain, fused))
    assert len(backend.seen) == (8 if flip else 4)
    assert fused.corners == approx(plain.corners - (2, 0), abs=0.05)
    assert fused.scores == approx([0.8, 0.8])


def view(*rows):
    table = np.array(rows, float).reshape(-1, 7)
    return RawDetections(table[:, :5], table[:, 5], table[:, 6].astype(int))


def test_fusion_by_hand():
    # The second view gives the first object with its sides swapped, and misses the other.
    first = view([10, 10, 20, 10, 88, 0.9, 0], [90, 90, 8, 8, 0, 0.8, 1])
    fused = fuse([first, view([12, 10, 14, 20, 2, 0.3, 0]), view()], 9, one_class=True)
    assert fused.boxes == approx(np.array([[10.5, 10, 20, 11, 89], [90, 90, 8, 8, 0]]))
    assert (fused.scores, fused.classes.tolist()) == (approx([0.4, 0.8 / 3]), [0, 1])
    assert len(fuse([first], 1, one_class=True).scores) == 1
    assert not len(fuse([view(), view()], 9, one_class=True).scores)


def test_overlapping_neighbours_stay_apart():
    pair = view([10, 10, 20, 10, 0, 0.9, 0], [14, 10, 20, 10, 0, 0.8, 0])  # IoU 2/3
    assert fuse([pair] * 3, 9, one_class=True).boxes == approx(pair.boxes)


def test_views_vote_on_the_class():
    views = [view([10, 10, 20, 10, 0, *guess]) for guess in ((0.9, 0), (0.6, 1), (0.6, 1))]
    assert fuse(views, 9, one_class=True).classes.tolist() == [1]
    assert fuse(views, 9, one_class=False).scores == approx([0.4, 0.3])
