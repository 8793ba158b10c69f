import numpy as np
import pytest

from aerodet.errors import AerodetError
from aerodet.formats import dota
from aerodet.geometry import Objects, boxes_to_corners, clip, overlapping_pairs
from aerodet.scenes.merge import merge_tiles
from aerodet.scenes.raster import Raster
from aerodet.scenes.tiles import Window, tile_grid, tile_origins
from tests.oracles import assert_same_boxes

LEFT, RIGHT = tile_grid(1848, 1024, 1024, 200)


@pytest.mark.parametrize(
    ("length", "origins"),
    [(1, [0]), (1024, [0]), (1025, [0, 1]), (1848, [0, 824]), (2000, [0, 824, 976])],
)
def test_the_last_tile_slides_back_to_the_edge(length, origins):
    assert tile_origins(length, 1024, 200) == origins


def test_an_overlap_as_large_as_the_tile_is_refused():
    with pytest.raises(AerodetError, match="overlap"):
        tile_origins(5000, 1024, 1024)


def two_tiles(left, right, left_scores=0.9, right_scores=0.8, **options):
    tiles = [
        (LEFT, Objects.from_boxes(left, "ship", left_scores)),
        (RIGHT, Objects.from_boxes(right, "ship", right_scores)),
    ]
    return merge_tiles(tiles, **options)


@pytest.mark.parametrize("strategy", ["seams", "nms"])
def test_an_object_in_the_overlap_comes_back_once(strategy):
    merged = two_tiles([(900, 500, 40, 20, 30)], [(76, 500, 40, 20, 30)], strategy=strategy)
    assert_same_boxes(merged.corners, [(900, 500, 40, 20, 30)])


def test_a_whole_object_beats_its_better_scored_piece():
    merged = two_tiles([(1002, 500, 44, 20, 0)], [(196, 500, 80, 20, 0)], 0.95, 0.8)
    assert_same_boxes(merged.corners, [(1020, 500, 80, 20, 0)])


def test_a_piece_that_was_taken_for_another_class_gives_way_too():
    pieces = [(1002, 500, 44, 20, 0), (1002, 501, 44, 20, 0), (1014, 100, 20, 8, 0)]
    wholes = [(196, 500, 80, 20, 0), (196, 100, 200, 150, 0)]
    left = Objects.from_boxes(pieces, ["car", "ship", "ship"], 0.6)
    merged = merge_tiles(
        [(LEFT, left), (RIGHT, Objects.from_boxes(wholes, ["ship", "harbor"], 0.9))]
    )
    assert merged.classes.tolist() == ["ship", "harbor", "ship"]
    assert_same_boxes(merged.corners[::2], [(1020, 500, 80, 20, 0), pieces[2]])


@pytest.mark.parametrize("gap", [4, 7, 10])
def test_a_piece_that_ends_short_of_the_seam_gives_way_under_every_class(gap):
    whole, piece = (820, 500, 80, 20, 0), ((36 + gap) / 2, 500, 36 - gap, 20, 0)
    pieces = Objects.from_boxes([piece, piece], ["ship", "car"], [0.6, 0.4])
    merged = merge_tiles([(LEFT, Objects.from_boxes([whole], "ship", 0.8)), (RIGHT, pieces)])
    assert_same_boxes(merged.corners, [whole])


def test_a_sloppy_box_does_not_chain_two_neighbours():
    upper, lower, both = (50, 50, 40, 10, 0), (50, 62, 40, 10, 0), (50, 56, 40, 22, 0)
    seen = [upper, upper, upper, both, lower, lower, lower]
    tiles = [
        (Window(0, 0, 100 + n, 100), Objects.from_boxes([box], "car", 0.5 if box == both else 0.9))
        for n, box in enumerate(seen)
    ]
    assert_same_boxes(merge_tiles(tiles).corners, [upper, lower])


@pytest.mark.parametrize("small", ["ship", "harbor"])
def test_a_long_object_does_not_give_way_to_a_small_one_in_the_overlap(small):
    left = Objects.from_boxes([(812, 500, 424, 60, 0)], "harbor", 0.95)
    inside = [(213, 500, 426, 60, 0), (100, 500, 160, 45, 0)][small == "harbor" :]
    right = Objects.from_boxes(inside, ["harbor", small][-len(inside) :], 0.6)
    merged = merge_tiles([(LEFT, left), (RIGHT, right)])
    joined = [(925, 500, 650, 60, 0), (924, 500, 160, 45, 0)]
    assert_same_boxes(merged.corners, joined if small == "ship" else [(812, 500, 424, 60, 0)])


def test_tiles_that_disagree_on_the_class_still_give_one_box():
    car = Objects.from_boxes([(900, 500, 40, 20, 30)], "car", 0.7)
    truck = Objects.from_boxes([(76, 500, 41, 20, 30)], "truck", 0.8)
    assert merge_tiles([(LEFT, car), (RIGHT, truck)]).classes.tolist() == ["truck"]


def test_a_faint_box_does_not_replace_a_confident_one():
    merged = two_tiles([(1002, 500, 44, 20, 0)], [(196, 503, 90, 26, 0)], 0.95, 0.02)
    assert_same_boxes(merged.corners, [(1002, 500, 44, 20, 0)])


def test_the_pieces_of_a_long_object_are_joined():
    merged = two_tiles([(862, 500, 324, 40, 0)], [(188, 500, 376, 40, 0)])
    assert_same_boxes(merged.corners, [(950, 500, 500, 40, 0)])


def test_merging_across_the_angles_wrap_keeps_the_direction():
    merged = two_tiles([(900, 500, 40, 10, 89)], [(76, 500, 40, 10, -89)])
    assert abs(merged.boxes[:, 4]) == pytest.approx([89])


def test_close_neighbours_survive():
    boxes = np.array([(900, 100, 100, 10, 45), (910, 110, 100, 10, 45), (905, 105, 150, 150, 0)])
    names = ["ship", "ship", "harbor"]
    tiles = [(w, Objects.from_boxes(boxes - [w.x0, 0, 0, 0, 0], names)) for w in (LEFT, RIGHT)]
    assert_same_boxes(merge_tiles(tiles).corners, boxes)


def test_seams_leaves_a_single_tile_alone_and_nms_does_not():
    tile = [
        (Window(0, 0, 99, 99), Objects.from_boxes([(50, 50, 40, 10, 0), (50, 55, 40, 10, 0)], "a"))
    ]
    assert (len(merge_tiles(tile, "seams")), len(merge_tiles(tile, "nms"))) == (2, 1)


def found_once(folder, strategy):
    """The share of objects that a perfect detector of pieces gives back exactly once."""
    once = total = 0
    for image in dota.read_split(folder).images:
        with Raster(image.path) as raster:
            scene = 0, 0, raster.width, raster.height
        labels = image.objects.with_corners(boxes_to_corners(image.objects.boxes))
        tiles = []
        for window in tile_grid(*scene[2:], 512, 100):
            pieces, shown = clip(labels.corners, window)
            tiles.append((window, labels.with_corners(pieces - window[:2])[shown > 0]))
        merged = merge_tiles(tiles, strategy)
        truth, found = clip(labels.corners, scene)[0], clip(merged.corners, scene)[0]
        i, _, overlap = overlapping_pairs(truth, found, (labels.classes, merged.classes))
        once += (np.bincount(i[overlap > 0.9], minlength=len(labels)) == 1).sum()
        total += max(len(labels), len(merged))
    return once / total


def test_real_scenes_come_back_whole(real_data):
    folder = real_data / "dota" / "scenes"
    assert found_once(folder, "seams") >= 0.99 > found_once(folder, "nms")


def test_merging_band_by_band_changes_nothing(monkeypatch):
    rng, tiles = np.random.default_rng(0), []
    boxes = rng.uniform([0, 0, 10, 4, -90], [900, 900, 90, 12, 90], (300, 5))
    for window in tile_grid(900, 900, 160, 64):
        corners, shown = clip(boxes_to_corners(boxes), window)
        corners = corners[shown > 0.2] - window[:2]
        tiles.append(
            (window, Objects.from_corners(corners, "a", rng.uniform(0.5, 1, len(corners))))
        )
    whole = merge_tiles(tiles)
    monkeypatch.setattr("aerodet.scenes.merge._BOXES_AT_ONCE", 40)
    assert 270 < len(whole) < 330
    np.testing.assert_array_equal(merge_tiles(iter(tiles)).corners, whole.corners)
