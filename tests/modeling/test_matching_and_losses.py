import math

import pytest
import torch
from fvcore.nn import sigmoid_focal_loss

from aerodet.geometry import iou
from aerodet.modeling.assignment import identity_shift, match
from aerodet.modeling.denoising import Noise, copy_objects
from aerodet.modeling.dense import best_positions, nearest_positions
from aerodet.modeling.losses import SetLoss, focal_cost, focal_loss, quality_focal_loss
from aerodet.modeling.structures import Matches, Predictions, Targets
from aerodet.ops.pyramid import Pyramid


def targets_of(boxes, classes, counts):
    images = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    boxes, total = torch.tensor(boxes).float().view(-1, 5), torch.tensor(max(1.0, sum(counts)))
    return Targets(boxes, torch.tensor(classes).long(), images, counts, total)


def terms(**options):
    weights = {"cost_weights": (1, 1, 1), "loss_weights": (1, 1, 1)}
    return SetLoss(distance=lambda a, b: (a - b).abs().sum(-1), overlap=iou, **weights, **options)


def test_costs_that_are_not_finite_are_avoided_with_a_warning(caplog):
    by_query = torch.tensor([[torch.nan, 1], [2, torch.inf], [5, 6]])
    matches = match(by_query.T[None], [2])
    assert (matches.queries.tolist(), matches.objects.tolist()) == ([[1, 0]], [[0, 1]])
    assert "not finite" in caplog.text


def test_each_image_is_matched_by_itself():
    matches = match(torch.tensor([[[0.0, 9], [1, 2], [1, 9]]]), [1, 0, 2])
    assert (matches.queries.tolist(), matches.objects.tolist()) == ([[0, 1, 0]], [[0, 1, 2]])


def test_more_objects_than_queries(caplog):
    torch.manual_seed(0)
    matches = match(torch.rand(1, 1200, 300), [1200])
    assert len(matches.queries.unique()) == len(matches.objects.unique()) == 300
    assert "1200 objects" in caplog.text
    assert "300 queries" in caplog.text


def test_identity_shift_counts_changed_queries():
    queries, objects = (
        torch.tensor([[4, 7], [4, 7], [7, 5]]),
        torch.tensor([[0, 1], [0, 1], [1, 0]]),
    )
    assert identity_shift(Matches(queries, objects)) == 0.25


def test_focal_loss_and_cost_equal_fvcores():
    logits = torch.linspace(-12, 12, 25)
    ones, zeros = (sigmoid_focal_loss(logits, torch.full((25,), t), 0.25, 2) for t in (1.0, 0.0))
    torch.testing.assert_close(focal_loss(logits, torch.ones(25)), ones)
    torch.testing.assert_close(focal_loss(logits, torch.zeros(25)), zeros)
    torch.testing.assert_close(focal_cost(logits), ones - zeros)


def test_a_half_precision_logit_keeps_its_loss():
    loss = quality_focal_loss(torch.tensor([12], dtype=torch.float16), torch.zeros(1))
    assert loss.item() == pytest.approx(12, abs=1e-3)


def test_the_losses_of_an_empty_batch():
    logits = torch.zeros(1, 1, 10, 2, requires_grad=True)
    found, targets = Predictions(logits, torch.ones(1, 1, 10, 5)), targets_of([], [], [0])
    losses = terms().losses(found, targets, match(terms().costs(found, targets).sum(0), [0]))
    assert {name: round(value.item(), 4) for name, value in losses.items()} == {
        "loss_cls": 2.5993,
        "loss_box": 0,
        "loss_iou": 0,
    }


def test_an_iou_aware_target_is_the_overlap():
    found = Predictions(torch.zeros(1, 1, 1, 1), torch.tensor([0.0, 0, 4, 2, 0]).view(1, 1, 1, 5))
    pair = Matches(torch.zeros(1, 1).long(), torch.zeros(1, 1).long())
    losses = terms(iou_aware=True).losses(found, targets_of([0, 0, 3, 2, 0], [0], [1]), pair)
    assert losses["loss_cls"].item() == pytest.approx(math.log(2) * (0.75 - 0.5) ** 2)
    assert (losses["loss_box"].item(), losses["loss_iou"].item()) == pytest.approx((1, 0.25))


def test_copies_count_each_object_once():
    targets = targets_of([[n] * 5 for n in range(1, 9)], [0] * 8, [2, 0, 6])
    for repeat in False, True:
        copies = copy_objects(targets, 4, Noise(targets), repeat=repeat)
        torch.testing.assert_close(copies.weights.sum(1), torch.tensor([2, 0, 6]) / 8)
        assert set(copies.boxes[0, copies.weights[0] > 0, 0].tolist()) == {1, 2}
        assert len(set(copies.boxes[2, :, 0].tolist()) & {3, 4, 5, 6, 7, 8}) == 4


@pytest.fixture
def pyramid():
    return Pyramid([torch.zeros(1, 1, 64 // s, 96 // s) for s in (4, 8)], (4, 8))


def test_an_object_supervises_its_nearest_positions_on_its_level(pyramid):
    boxes, layout = torch.tensor([[33.0, 21.3, 20, 10], [1, 2, 40, 30]]), pyramid.layout
    positions, _ = nearest_positions(layout, boxes, 7)
    for level, (box, found) in enumerate(zip(boxes, positions, strict=True)):
        distance = (layout.centres - box[:2]).norm(dim=1) + 1e4 * (layout.levels != level)
        assert set(found.tolist()) == set(distance.argsort()[:7].tolist())


def test_only_peaks_inside_the_image_are_proposed(pyramid):
    logits = torch.full((1, 480, 1), -9.0)
    logits[0, [25, 26, 100, 23], 0] = torch.tensor([5.0, 4, 3, 9])  # 23 is at x = 94
    inside = pyramid.inside(torch.tensor([[70.0, 64]]))
    assert best_positions(pyramid, logits, inside, 2, peaks_only=False).tolist() == [[25, 26]]
    assert best_positions(pyramid, logits, inside, 2, peaks_only=True).tolist() == [[25, 100]]
