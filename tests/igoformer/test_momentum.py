"""Equations 13 to 16 against cases worked by hand."""

import math

import pytest
import torch

from aerodet.modeling.assignment import identity_shift, match
from aerodet.modeling.structures import Predictions
from igoformer.momentum import Momentum
from tests.models import sample, tiny_model

ONE_OBJECT = torch.zeros(1, dtype=torch.long)


def stages(logits, widths):
    """One query and one class over the stages, with concentric boxes of height 2."""
    boxes = torch.tensor([[0, 0, width, 2, 0.0] for width in widths])
    return Predictions(torch.tensor(logits).view(-1, 1, 1, 1), boxes.view(-1, 1, 1, 5))


@pytest.mark.parametrize(("smoothing", "expected"), [("fixed", [8, 5, 4.25]), ("none", [8, 4, 4])])
def test_equation_13(smoothing, expected):
    costs = torch.zeros(3, 3, 1, 1)
    costs[0, :, 0, 0] = torch.tensor([8.0, 4, 4])
    momentum = Momentum(smoothing=smoothing, fixed_factor=0.25)
    assert momentum(costs, stages([0.0] * 3, [4] * 3), ONE_OBJECT).flatten().tolist() == expected


# (class, background) goes from (1/2, 1/2) to (3/4, 1/4), and the box from width 4 to width 3.
CHANGE = stages([0, math.log(3)], [4, 3])
ETA_CLASS = 1 - math.exp(-0.8 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5)))


def test_equations_14_and_15():
    factors = Momentum(smoothing="adaptive", alpha=0.8).factors(CHANGE)
    assert factors.flatten().tolist() == pytest.approx([0.09936, 0.25, 0.25], abs=1e-5)


def test_equation_16():
    class_box_iou = torch.tensor([[2.0, 1], [8, 4], [0, 4]]).view(3, 2, 1, 1)
    smoothed = Momentum(smoothing="adaptive", alpha=0.8)(class_box_iou, CHANGE, ONE_OBJECT)
    second = (2 * ETA_CLASS + 1 - ETA_CLASS) + (0.25 * 8 + 0.75 * 4) + (0.25 * 0 + 0.75 * 4)
    assert smoothed.flatten().tolist() == pytest.approx([10, second])


def test_a_query_that_jumps_onto_an_object_does_not_take_it_at_once():
    boxes = torch.tensor(
        [[[0, 0, 4, 2, 0], [50, 0, 4, 2, 0]], [[0, 0, 4, 2, 0], [1, 0, 4, 2, 0.0]]]
    )
    found = Predictions(torch.zeros(2, 1, 2, 1), boxes[:, None])
    costs = torch.zeros(3, 2, 1, 2)
    costs[1, :, 0] = (boxes[..., 0] - 0.9).abs()
    smoothed = Momentum(smoothing="adaptive")(costs, found, ONE_OBJECT)
    assert identity_shift(match(costs.sum(0), [1])) == 1
    assert identity_shift(match(smoothed, [1])) == 0


def test_training_logs_both_rates_of_identity_shift(events):
    model = tiny_model("igoformer", shaken=True, MODEL__IGOFORMER__NUM_STAGES=6).train()
    model([sample(model, 12, seed=seed) for seed in range(4)])
    rates = {name: value for name, (value, _) in events.latest().items()}
    assert 0 <= rates["identity_shift"] < rates["identity_shift_stagewise"] <= 1
