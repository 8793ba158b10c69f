import numpy as np
import pytest
import shapely
import torch

from aerodet.geometry import (
    areas,
    boxes_to_corners,
    clip,
    corners_to_boxes,
    iou,
    overlapping_pairs,
    pairwise_iou,
    polygon_iou,
    polygon_nms,
    polygons,
    untangle,
)
from tests.oracles import random_boxes, shapely_iou


def of_boxes(a, b):
    return iou(torch.tensor(a, dtype=torch.float64), torch.tensor(b, dtype=torch.float64)).numpy()


def of_polygons(a, b):
    return polygon_iou(boxes_to_corners(a), boxes_to_corners(b))


both_overlaps = pytest.mark.parametrize("overlap", [of_boxes, of_polygons])

HARD_PAIRS = [
    ((0, 0, 3, 1, 14), (0, 0, 2, 1, 14), 2 / 3),
    ((0, 0, 15, 8, 19), (0, 0, 8, 15, -71), 1),
    ((0, 0, 11, 8, 65), (0, 0, 11, 8, 245), 1),
    ((0, 0, 14, 7, 73), (0, 0, 7, 14, -17), 1),
    ((0, 0, 12, 1, 65), (0, 0, 12, 1, 245), 1),
    ((0, 0, 13, 1, 68), (0, 0, 13, 1, 248), 1),
    ((0, 0, 2, 1, 20), (0, 0, 2, 1, 200), 1),
    ((0.5, 0.5, 0.002, 0.002, 0), (0.503, 0.5, 0.002, 0.002, 0), 0),
    ((50, 50, 20, 20, 0), (50, 50, 20, 20, 90), 1),
    ((50, 50, 20, 20, 0), (50, 50, 20, 20, 45), 0.7071),
    ((50, 50, 40, 10, 89), (50, 50, 40, 10, -89), 0.9296),
    ((50, 50, 40, 10, 90), (50, 50, 10, 40, 0), 1),
    ((100, 100, 30, 4, 65), (100, 100, 30, 4, 245), 1),
    ((100, 100, 30, 10, 65), (100, 100, 30, 10, 245), 1),
    ((100, 100, 50, 10, -82), (100, 100, 48, 10, -82), 0.96),
    ((100, 100, 100, 10, 45), (110, 110, 100, 10, 45), 0),
]
MAP_UNITS = [
    ((5e5, 5e6, 4, 2, 0), (5e5, 5e6 + 0.24, 4, 2, 0), 0.7857),
    ((500000, 5000000.2, 4, 0.4, 0), (500000, 5000000.3, 4, 0.4, 0), 0.6),
]


@both_overlaps
@pytest.mark.parametrize(("a", "b", "expected"), HARD_PAIRS + MAP_UNITS)
def test_pairs_that_other_implementations_get_wrong(overlap, a, b, expected):
    np.testing.assert_allclose(overlap([a, b], [b, a]), expected, atol=5e-5)


def test_the_hard_pairs_in_float32():
    a, b, expected = (torch.tensor(c, dtype=torch.float32) for c in zip(*HARD_PAIRS, strict=True))
    torch.testing.assert_close(pairwise_iou(a, b).diagonal(), expected, atol=5e-5, rtol=0)


@both_overlaps
def test_random_boxes_agree_with_shapely(overlap):
    rng = np.random.default_rng(0)
    a, b = random_boxes(rng, 3000), random_boxes(rng, 3000)
    expected = shapely_iou(boxes_to_corners(a), boxes_to_corners(b))
    assert 0.5 < (expected > 0).mean() < 0.95
    np.testing.assert_allclose(overlap(a, b), expected, atol=1e-9, rtol=0)


@both_overlaps
def test_boxes_with_sides_on_one_line_agree_with_shapely(overlap):
    rng = np.random.default_rng(1)
    a = random_boxes(rng, 3000).round()
    a[:500, 4] = 90 * rng.integers(-4, 4, 500)
    b, turns = a.copy(), rng.integers(-2, 3, 3000)
    b[:, 2] = np.maximum(b[:, 2] - rng.integers(0, 3, 3000), 1)
    b[turns % 2 == 1, 2:4] = b[turns % 2 == 1, 2:4][:, ::-1]
    b[:, 4] += 90 * turns
    expected = shapely_iou(boxes_to_corners(a), boxes_to_corners(b))
    np.testing.assert_allclose(overlap(a, b), expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("on_a_grid", [False, True])
def test_any_simple_quadrilaterals_agree_with_shapely(on_a_grid):
    points = np.random.default_rng(2).uniform(0, 9, (6000, 4, 2))
    quads, _ = untangle(points.round() if on_a_grid else points)
    quads = quads[shapely.is_valid(shapely.polygons(quads)) & (areas(quads) > 0.5)][:4000]
    assert not shapely.equals(shapely.convex_hull(p := shapely.polygons(quads)), p).all()
    a, b = quads[:2000], quads[2000:]
    np.testing.assert_allclose(polygon_iou(a, b), shapely_iou(a, b), atol=1e-9, rtol=0)


def test_the_gradient_matches_finite_differences():
    rng = np.random.default_rng(3)
    a, b = (torch.tensor(random_boxes(rng, 24, 12)) for _ in "ab")
    a[:12, 4] = b[:12, 4] = 0  # parallel sides, as every prior has with an upright label
    assert torch.autograd.gradcheck(iou, (a.requires_grad_(), b.requires_grad_()), atol=1e-5)


def test_gradients_are_finite_for_equal_far_and_empty_boxes():
    a = torch.tensor([[5.0, 5, 4, 2, 30], [900, 900, 4, 2, 0], [5, 5, 0, 0, 0]], requires_grad=True)
    iou(a, torch.tensor([5.0, 5, 4, 2, 30])).sum().backward()
    assert a.grad.isfinite().all()


def test_half_precision_boxes_are_measured_in_float32():
    boxes = torch.tensor([[500, 500, 300, 300, 0], [500, 500, 300, 150, 0]], dtype=torch.float16)
    assert pairwise_iou(boxes, boxes).tolist() == [[1, 0.5], [0.5, 1]]


def test_pairwise_iou_takes_empty_and_large_input():
    boxes = torch.tensor(random_boxes(np.random.default_rng(4), 600, 500))
    assert pairwise_iou(boxes[:0], boxes).shape == (0, 600)
    assert pairwise_iou(boxes, boxes[:0]).shape == (600, 0)
    i, j, expected = overlapping_pairs(*[boxes_to_corners(boxes)] * 2)
    dense = np.zeros((600, 600))
    dense[i, j] = expected
    np.testing.assert_allclose(pairwise_iou(boxes, boxes), dense, atol=1e-9)


@pytest.mark.parametrize("bad", [[0, 0, -4, -2, 0], [0, 0, 4, 2], [np.nan, 0, 4, 2, 0]])
def test_pairwise_iou_refuses_what_is_not_a_box(bad):
    with pytest.raises(ValueError, match="Boxes must"):
        pairwise_iou(torch.tensor([bad]), torch.tensor([[0, 0, 4, 2, 0]]))


@pytest.mark.parametrize(
    ("boxes", "threshold", "kept"),
    [
        ([(0, 0, 8, 6, 65), (0, 0, 8, 6, 245)], 0.5, [0]),
        ([(0, 0, 8, 6, 245), (0, 0, 8, 6, 65)], 0.5, [0]),
        ([(100, 100, 50, 10, -82), (100, 100, 48, 10, -82)], 0.5, [0]),
        ([(0, 0, 4, 2, 0), (0, 0, 2, 2, 0)], 0.5, [0, 1]),
        ([(100, 100, 100, 10, 45), (110, 110, 100, 10, 45)], 0, [0, 1]),
        ([(0, 0, 4, 2, 0), (0, 0, 4, 2, 0), (np.nan, 0, 4, 2, 0)], 0.5, [0]),
        ([], 0.5, []),
    ],
)
def test_nms_on_hard_cases(boxes, threshold, kept):
    scores = np.linspace(1, 0.5, len(boxes))
    assert polygon_nms(boxes_to_corners(boxes), scores, threshold).tolist() == kept


def test_nms_equals_the_obvious_loop():
    rng = np.random.default_rng(5)
    corners = boxes_to_corners(random_boxes(rng, 150, 100))
    scores, groups = rng.random(150).round(1), rng.choice(["a", "b"], 150)
    kept = []
    for row in np.argsort(-scores, kind="stable"):
        rivals = corners[[other for other in kept if groups[other] == groups[row]]]
        if not len(rivals) or shapely_iou(corners[[row]], rivals).max() <= 0.2:
            kept.append(row)
    assert 20 < len(kept) < 130
    assert polygon_nms(corners, scores, 0.2, groups).tolist() == kept


def test_a_cut_box_keeps_its_angle_and_covers_its_piece():
    corners = boxes_to_corners([[1020, 500, 80, 20, 30], [50, 50, 8, 4, 10], [2000, 5, 8, 4, 0]])
    pieces, shown = clip(corners, (0, 0, 1024, 1024))
    np.testing.assert_allclose(shown, [0.5577, 1, 0], atol=5e-5)
    # Along its axis the piece runs from -40 to where its outer side meets x = 1024.
    length = 40 + (4 + 10 * np.sin(np.pi / 6)) / np.cos(np.pi / 6)
    np.testing.assert_allclose(corners_to_boxes(pieces)[0, 2:], [length, 20, 30], atol=1e-6)
    np.testing.assert_array_equal(pieces[1:], corners[1:])


def test_the_tree_finds_the_pairs_that_comparing_all_does(monkeypatch):
    rng = np.random.default_rng(0)
    a, b = (boxes_to_corners(rng.uniform(0, [99, 99, 20, 9, 180], (n, 5))) for n in (80, 50))
    groups, found = (rng.choice(["x", "y"], 80), rng.choice(["x", "y"], 50)), []
    for limit in 0, 10**6:
        monkeypatch.setattr(polygons, "_ALL_PAIRS", limit)
        i, j = polygons.touching_pairs(a, b, groups)
        assert (np.diff(i) >= 0).all()
        found.append(set(zip(i, j, strict=True)))
    assert found[0] == found[1] != set()


@pytest.mark.parametrize("step", [0, 1])
def test_a_clipped_polygon_spans_what_shapely_leaves_of_it(step):
    points = np.random.default_rng(0).uniform(-6, 16, (2000, 4, 2))
    corners = untangle(points.round() if step else points)[0]
    corners = corners[shapely.is_valid(shapely.polygons(corners))]
    pieces, shown = clip(corners, (0, 0, 10, 8))
    cut = (shown > 1e-9) & (shown < 1)
    left = shapely.intersection(shapely.polygons(corners[cut]), shapely.box(0, 0, 10, 8))
    boxes = shapely.polygons(pieces[cut])
    assert shapely.covers(shapely.buffer(boxes, 1e-6), left).all()
    sides = shapely.linestrings(np.stack([pieces[cut], np.roll(pieces[cut], 1, 1)], 2))
    assert shapely.distance(sides, left[:, None]).max() < 1e-6
