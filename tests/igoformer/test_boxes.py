import math
from functools import partial

import pytest
import torch

from igoformer.boxes import apply_deltas, jitter, relative_distance, tile_distance
from tests.models import sample, tiny_model

distances = pytest.mark.parametrize(
    "distance", [partial(tile_distance, tile=1024), relative_distance]
)


def box(*values):
    return torch.tensor(values, dtype=torch.float32)


@distances
def test_the_distance_ignores_how_a_label_is_spelled(distance):
    torch.manual_seed(0)
    found, truth = torch.rand(2, 200, 5) * box(99, 99, 50, 50, 360) + box(0, 0, 1, 1, -180)
    swapped = truth[:, [0, 1, 3, 2, 4]] + box(0, 0, 0, 0, 90)
    for spelling in swapped, truth + box(0, 0, 0, 0, 180), swapped - box(0, 0, 0, 0, 180):
        torch.testing.assert_close(distance(found, spelling), distance(found, truth))


@distances
def test_equal_boxes_cost_nothing_and_a_turned_square_does(distance):
    assert distance(box(50, 50, 20, 20, 0), box(50, 50, 20, 20, 90)) == 0
    assert distance(box(50, 50, 40, 10, 90), box(50, 50, 10, 40, 0)) == 0
    assert distance(box(50, 50, 20, 20, 0), box(50, 50, 20, 20, 45)) > 0.2


def test_distances_worked_by_hand():
    found, truth = box(60, 50, 80, 10, 89), box(50, 50, 40, 10, -89)
    assert relative_distance(found, truth) == pytest.approx(10 / 20 + math.log(2) + math.radians(2))
    assert tile_distance(found, truth, 1000) == pytest.approx(0.01 + 0.04 + 2 / 180 - 3 * 0.0005)


def test_deltas_apply_in_the_boxs_own_frame():
    moved = apply_deltas(box(100, 50, 40, 10, 90), box(0.2, 0.4, math.log(2), 0, math.radians(10)))
    torch.testing.assert_close(moved, box(102, 46, 80, 10, -80))


def test_jitter_stays_within_its_bounds():
    torch.manual_seed(0)
    label = box(100, 100, 10, 40, 90)  # also spelled (40, 10, 0)
    noisy = jitter(label.expand(2000, 5), torch.rand(2000, 5))
    changes = torch.cat([noisy[:, :2] - 100, (noisy[:, 2:4] / box(40, 10)).log(), noisy[:, 4:]], 1)
    for extreme in changes.amax(0), -changes.amin(0):
        torch.testing.assert_close(extreme, box(10, 2.5, 0.4, 0.4, 35), rtol=0.01, atol=0)


@pytest.mark.usefixtures("events")
def test_noisy_queries_are_unseen_by_the_real_ones():
    model = tiny_model("igoformer-small", shaken=True).train()
    batch = [sample(model, 5)]
    first, second = model(batch), model(batch)
    for name in first:
        assert torch.isclose(first[name], second[name]) == ("noisy" not in name), name
