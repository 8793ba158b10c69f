"""Suppression against a slow and obvious one, and the merging of upright boxes."""

import numpy as np
import pytest
import shapely
from pytest import approx

from aerodet.evaluation.merging import merge_scenes
from aerodet.formats.patches import patches_from_names
from aerodet.geometry import Objects, boxes_to_corners, envelopes, polygon_nms
from aerodet.scenes.merge import merge_tiles
from aerodet.scenes.tiles import Window


@pytest.mark.parametrize("field", [60, 900])
def test_suppression_of_many_boxes(field):
    rng, count = np.random.default_rng(field), 2500
    corners = boxes_to_corners(
        rng.uniform([0, 0, 9, 4, 0], [field, field, 40, 20, 180], (count, 5))
    )
    scores, groups = rng.random(count).round(2), rng.choice(["a", "b", "c"], count)
    shapes, kept = shapely.polygons(corners), []
    for row in np.argsort(-scores, kind="stable"):
        rivals = shapes[kept][groups[kept] == groups[row]]
        rivals = rivals[shapely.intersects(shapes[row], rivals)]
        shared = shapely.area(shapely.intersection(shapes[row], rivals))
        if not (shared / (shapely.area(rivals) + shapes[row].area - shared) > 0.2).any():
            kept.append(row)
    assert polygon_nms(corners, scores, 0.2, groups).tolist() == kept


def test_suppression_along_a_chain():
    corners = boxes_to_corners([(6 * n, 0, 10, 10, 0) for n in range(3000)])
    assert polygon_nms(corners, -np.arange(3000.0), 0.1).tolist() == list(range(0, 3000, 2))


def test_upright_pieces_join_to_an_upright_box():
    tiles = [
        (Window(0, 0, 1024, 1024), Objects.from_boxes([(762, 500, 524, 40, 0)], "ship")),
        (Window(824, 0, 1848, 1024), Objects.from_boxes([(300, 515, 600, 40, 0)], "ship")),
    ]
    joined = merge_tiles(tiles, upright=True)
    assert joined.corners.tolist() == [[[500, 480], [1424, 480], [1424, 535], [500, 535]]]


def test_upright_suppression_takes_task_2s_iou():
    pair = Objects.from_boxes([(5, 5, 10, 10, 0), (13.5, 5, 10, 10, 0)], "ship")  # 0.081 or 0.128
    tiles = [(Window(0, 0, 64, 64), pair)]
    assert [len(merge_tiles(tiles, "nms", 0.1, upright=flag)) for flag in (False, True)] == [2, 1]


@pytest.mark.parametrize(
    ("naming", "name", "bounds"),
    [
        ("devkit", "a__b__0.5__824___0", [1808, 80, 1888, 120]),
        ("mmrotate", "a__b__2048__824___0", [904, 40, 944, 60]),
    ],
)
def test_patches_go_back_to_their_scene(naming, name, bounds):
    tiles = [(name, Window(0, 0, 1024, 1024), Objects.from_boxes([(100, 50, 40, 20, 0)], "ship"))]
    merged = merge_scenes(tiles, patches_from_names([name], naming), "seams", 0.1, False)
    assert envelopes(merged["a__b"].corners)[0] == approx(bounds)
    assert list(merge_scenes(tiles, None, "seams", 0.1, False)) == [name]
