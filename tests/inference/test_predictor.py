import cv2
import numpy as np
import pytest

from aerodet.engine.torch_backend import build_predictor
from aerodet.errors import AerodetError
from aerodet.geometry import boxes_to_corners, corners_to_boxes, overlapping_pairs
from aerodet.model_zoo import get_config
from tests.models import Blobs, stand_in, tiny_config, tiny_model
from tests.oracles import assert_same_boxes


def test_a_large_scene_is_tiled_and_comes_back_whole(tmp_path):
    image = np.zeros((300, 700), np.uint8)
    image[10:20, 100:600] = image[100:110, 230:250] = image[280:290, 660:690] = 255
    cv2.imwrite(str(tmp_path / "scene.png"), image)
    for source in image, tmp_path / "scene.png", str(tmp_path / "scene.png"):
        found = stand_in(Blobs()).predict(source)
        expected = [(350, 15, 500, 10, 0), (240, 105, 20, 10, 0), (675, 285, 30, 10, 0)]
        assert_same_boxes(found.corners[found.boxes[:, 1].argsort()], expected)


def test_detections_in_the_padding_and_broken_ones_are_dropped():
    boxes = [(100, 50, 40, 20, 30), (600, 600, 40, 20, 0), (float("nan"), 5, 4, 2, 0)]
    found = stand_in(Blobs(extra=boxes)).predict(np.full((100, 200, 3), (0, 9, 9), np.uint8))
    assert_same_boxes(found.corners, boxes[:1])


def test_a_box_on_a_white_collar_is_dropped_and_a_white_object_is_not():
    image = np.full((100, 200), 40, np.uint8)
    image[:, 150:] = image[40:50, 20:60] = 255
    boxes = [(40, 45, 38, 8, 0), (180, 50, 30, 10, 0)]
    assert_same_boxes(stand_in(Blobs(0, boxes)).predict(image).corners, boxes[:1])


def test_a_tile_with_more_objects_than_queries_loses_none(caplog):
    image = np.zeros((256, 256), np.uint8)
    places = [(x, y) for x in range(4, 250, 20) for y in range(4, 250, 20)]
    for x, y in places:
        image[y : y + 4, x : x + 8] = 255
    truth = boxes_to_corners([(x + 4, y + 2, 8, 4, 0) for x, y in places])
    found = stand_in(Blobs()).predict(image)
    assert len(found) == (overlapping_pairs(found.corners, truth)[2] > 0.99).sum() == 169
    assert not caplog.text
    assert len(stand_in(Blobs(), TILES__SUBDIVIDE=False).predict(image)) == 20
    assert "may be missing" in caplog.text


@pytest.mark.parametrize("name", ["igoformer-small", "qodetr-small"])
def test_an_image_does_not_depend_on_those_beside_it(name):
    rng = np.random.default_rng(0)
    images = [
        rng.integers(256, size=(*s, 3), dtype=np.uint8)
        for s in [(60, 90), (50, 70), (1, 1), (99, 33)]
    ]
    many = build_predictor(
        tiny_config(name, TEST__BATCH=4), tiny_model(name, shaken=True).eval(), list("abc")
    )
    for image, found in zip(images, many.predict_many(images, 0), strict=True):
        alone = many.predict(image, 0)
        np.testing.assert_allclose(corners_to_boxes(found.corners), alone.boxes, atol=0.01)


@pytest.mark.parametrize("shape", [(3, 50, 50), (0, 5, 3), (5,)])
def test_arrays_that_are_not_images_are_refused(shape):
    with pytest.raises(AerodetError, match="uint8"):
        stand_in(Blobs()).predict(np.zeros(shape, np.uint8))


def test_several_scales_still_give_one_box_per_object():
    image, model = np.zeros((400, 600), np.uint8), Blobs()
    image[10:30, 100:500] = image[200:220, 230:270] = 255
    found = stand_in(model, TEST__SCALES=[0.5, 1, 2]).predict(image)
    expected = [(300, 20, 400, 20, 0), (250, 210, 40, 20, 0)]
    assert_same_boxes(found.corners[found.boxes[:, 1].argsort()], expected)
    assert set(model.seen) == {(256, 256), (200, 256)}


def test_a_large_object_among_many_small_ones_stays_whole():
    image = np.zeros((256, 256), np.uint8)
    image[4:100:12, 4:250:12] = image[200:240, 10:246] = 255
    found = stand_in(Blobs()).predict(image)
    assert len(found) == 8 * 21 + 1
    assert_same_boxes(found.corners[found.boxes[:, 2] > 2], [(128, 220, 236, 40, 0)])


@pytest.mark.parametrize(("limit", "kept"), [(0.7, [0, 2]), (1, [0, 1, 2])])
def test_a_duplicate_goes_and_an_overlapping_neighbour_stays(limit, kept):
    boxes = np.array([(50, 50, 40, 10, 0), (51, 50, 40, 10, 0), (50, 53, 40, 10, 0)])
    model = stand_in(Blobs(extra=boxes.tolist()), TEST__DUPLICATE_IOU=limit)
    assert_same_boxes(model.predict(np.full((99, 99), 9, np.uint8)).corners, boxes[kept])


@pytest.mark.parametrize(
    ("side", "asked", "sizes"),
    [(640, 0, [1] * 20), (320, 0, [4] * 5), (32, 0, [16, 4]), (32, 9, [9, 9, 2])],
)
def test_small_images_share_the_room_of_a_tile(side, asked, sizes):
    cfg = get_config("igoformer-small", ["MODEL.DEVICE", "cpu", "TEST.BATCH", asked])
    reader = build_predictor(cfg, None, ["a"]).reader
    views = [view for n in range(20) for view in reader.plan(n, np.ones((side, side), np.uint8))]
    assert [len(batch) for batch in reader.read(reader.batches(views))] == sizes


def test_a_least_score_in_percent_is_refused():
    with pytest.raises(AerodetError, match="min_score must be from 0 to 1, not 30"):
        stand_in(Blobs()).predict(np.zeros((8, 8, 3), np.uint8), min_score=30)
