"""The criteria's weights and normalisers, as the configs give them, on cases worked by hand."""

import math

import pytest
import torch
from pytest import approx

from aerodet.modeling.dense import dense_losses
from aerodet.modeling.structures import Matches, Predictions, Targets
from tests.models import sample, tiny_model

# At a logit of 0: the focal loss of a positive and of a negative.
POSITIVE, NEGATIVE = 0.25 * math.log(2) / 4, 0.75 * math.log(2) / 4


def one_object(box):
    return Targets(torch.tensor([box]), *torch.zeros(2, 1).long(), [1], torch.tensor(1.0))


# The prediction is twice as wide as the label, so their IoU and GIoU are a half.
@pytest.mark.parametrize(
    ("name", "label", "distance", "cost_weights", "loss_weights"),
    [
        ("igoformer", [500.0, 500, 256, 64, 0], 256 / 1024 - 0.0005, (2, 5, 5), (2, 5, 5)),
        ("qodetr", [0.5, 0.5, 0.2, 0.1], 0.2, (2, 5, 2), (1, 5, 2)),
    ],
)
def test_the_papers_weights(name, label, distance, cost_weights, loss_weights):
    terms, targets = tiny_model(name).criterion.terms, one_object(label)
    box = torch.tensor(label)
    box[2] *= 2
    predicted = Predictions(torch.zeros(1, 1, 1, 1), box.view(1, 1, 1, -1))
    costs = terms.costs(predicted, targets).flatten() / torch.tensor(cost_weights)
    assert costs.tolist() == approx([POSITIVE - NEGATIVE, distance, 0.5], rel=1e-4)
    losses = terms.losses(predicted, targets, Matches(*torch.zeros(2, 1, 1).long()))
    unweighted = torch.stack([*losses.values()]) / torch.tensor(loss_weights)
    assert unweighted.tolist() == approx([POSITIVE, distance, 0.5], rel=1e-4)


@pytest.mark.parametrize("groups", [1, 5])
def test_the_denoising_loss_is_a_mean_over_the_groups(groups):
    model = tiny_model("qodetr", MODEL__QODETR__DENOISING__BUDGET=groups)
    noisy = model.denoising(one_object([0.5, 0.5, 0.2, 0.1]))
    boxes = torch.tensor([0.5, 0.5, 0.4, 0.1]).expand(1, 1, 2 * groups, 4)
    predicted = Predictions(torch.zeros(1, 1, 2 * groups, 1), boxes)
    losses = model.criterion.denoising_losses(predicted, noisy)
    assert [loss.item() for loss in losses.values()] == approx([POSITIVE + NEGATIVE, 5 * 0.2, 1])


def test_the_dense_loss_is_a_mean_over_an_objects_positions():
    terms, targets = tiny_model("qodetr").criterion.terms, one_object([0.5, 0.5, 0.2, 0.1])
    boxes, positions = torch.tensor([0.5, 0.5, 0.4, 0.1]).expand(1, 3, 4), torch.arange(3)[None]
    losses = dense_losses(terms, torch.zeros(1, 9, 1), boxes, positions, torch.ones(1, 3), targets)
    assert [loss.item() for loss in losses.values()] == approx([POSITIVE + 2 * NEGATIVE, 1, 1])


def test_a_stages_box_loss_does_not_reach_igoformers_earlier_boxes():
    model = tiny_model("igoformer", shaken=True)
    stages = model.all_stages(*model.preprocess([sample(model, 0)["image"]]))
    heads = [stage.deltas.weight for stage in model.decoder.stages]
    gradients = torch.autograd.grad(stages.boxes[1].sum(), heads, materialize_grads=True)
    assert [bool(gradient.any()) for gradient in gradients] == [False, True]
