import numpy as np
import pytest
import shapely

from aerodet.geometry import Objects, angle_error, boxes_to_corners, corners_to_boxes
from tests.oracles import assert_same_boxes, random_boxes


def test_a_positive_angle_turns_counter_clockwise_on_screen():
    expected = [(77.68, 51.34), (112.32, 31.34), (122.32, 48.66), (87.68, 68.66)]
    np.testing.assert_allclose(boxes_to_corners([[100, 50, 40, 20, 30]])[0], expected, atol=0.005)


@pytest.mark.parametrize("start", range(4))
@pytest.mark.parametrize("winding", [1, -1])
def test_every_vertex_order_gives_one_box(start, winding):
    corners = np.roll([(10, 10), (50, 10), (50, 30), (10, 30)], start, 0)[::winding]
    assert corners_to_boxes([corners]).tolist() == [[30, 20, 40, 20, 0]]


def test_boxes_survive_the_round_trip_in_one_spelling():
    boxes = random_boxes(np.random.default_rng(0), 500)
    boxes[:100, 4] = 45 * np.arange(100)
    fitted = corners_to_boxes(boxes_to_corners(boxes))
    assert_same_boxes(boxes_to_corners(fitted), boxes, 1e-9)
    assert (fitted[:, 2] >= fitted[:, 3]).all()
    assert ((fitted[:, 4] >= -90) & (fitted[:, 4] < 90)).all()


def test_the_fit_is_the_smallest_rectangle_around_any_four_points():
    points = np.random.default_rng(1).uniform(0, 50, (500, 4, 2))
    fitted = corners_to_boxes(points)
    smallest = shapely.area(shapely.oriented_envelope(shapely.multipoints(points)))
    np.testing.assert_allclose(fitted[:, 2] * fitted[:, 3], smallest, rtol=1e-9)
    grown = shapely.buffer(shapely.polygons(boxes_to_corners(fitted)), 1e-9)
    assert shapely.contains(grown, shapely.multipoints(points)).all()


@pytest.mark.parametrize(
    ("found", "truth", "expected"),
    [
        ((50, 50, 40, 10, 89), (50, 50, 40, 10, -89), 2),
        ((50, 50, 40, 10, 90), (50, 50, 10, 40, 0), 0),
        ((50, 50, 40, 10, 90), (50, 50, 40, 10, 0), 90),
        ((50, 50, 21, 20, 88), (50, 50, 21, 20, 0), 2),
    ],
)
def test_angle_error(found, truth, expected):
    error = angle_error(boxes_to_corners([found]), boxes_to_corners([truth]))
    assert error == pytest.approx([expected], abs=1e-9)


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match="cx, cy, w, h"):
        boxes_to_corners(np.zeros((5, 4)))
    with pytest.raises(ValueError, match="Corners"):
        corners_to_boxes(np.zeros((3, 8)))


def test_objects_index_and_join_like_arrays():
    cars = Objects.from_boxes([[1, 1, 4, 2, 0], [9, 9, 4, 2, 0]], "car", [0.5, 0.25])
    both = Objects.concatenate([cars, Objects.from_boxes([[5, 5, 2, 2, 0]], "storage tank")])
    assert both[both.scores > 0.3].classes.tolist() == ["car", "storage tank"]
    assert both[1].boxes.tolist() == [[9, 9, 4, 2, 0]]
    assert Objects.concatenate([]).boxes.shape == (0, 5)
