"""What must hold for every model."""

import pytest
import torch
from detectron2.structures import Boxes, RotatedBoxes

from aerodet.modeling.structures import Predictions
from tests.models import MODELS, sample, tiny_model

pytestmark = [pytest.mark.parametrize("name", MODELS), pytest.mark.usefixtures("events")]

BATCHES = {
    "mixed sizes": [(4, (64, 96)), (0, (40, 33)), (2, (70, 50))],
    "empty tiles": [(0, (64, 64)), (0, (64, 64))],
    "2000 objects": [(2000, (96, 96)), (1, (64, 64))],
    "one pixel": [(1, (1, 1))],
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_awkward_batches_give_every_weight_a_finite_gradient(name, precision):
    model = tiny_model(name, MODEL__PRECISION=precision).train()
    for case, images in BATCHES.items():
        model.zero_grad()
        losses = model([sample(model, *image) for image in images])
        sum(losses.values()).backward()
        assert all(v.isfinite() and v.dtype == torch.float32 for v in losses.values()), case
        for key, parameter in model.named_parameters():
            assert not parameter.requires_grad or parameter.grad.isfinite().all(), (case, key)
        if case == "empty tiles":
            assert not any(value for key, value in losses.items() if not key.endswith("_cls"))


@pytest.mark.parametrize("size", [(1, 1), (100, 200)])
def test_one_class_gives_at_most_one_box_per_query(name, size):
    model = tiny_model(name, MODEL__NUM_CLASSES=1, TEST__DETECTIONS_PER_IMAGE=300)
    assert sum(model.train()([sample(model, 3, size, classes=1)]).values()).isfinite()
    found = model.eval()([sample(model, 0, size)])[0]["instances"]
    assert 0 < len(found) <= 20
    assert found.image_size == size
    assert not found.pred_classes.any()
    assert found.pred_boxes.tensor.isfinite().all()


@pytest.mark.parametrize("best_only", [True, False])
def test_selection_takes_the_best_pairs_of_a_query_and_a_class(name, best_only):
    model = tiny_model(name, TEST__BEST_CLASS_ONLY=best_only, TEST__DETECTIONS_PER_IMAGE=2)
    logits = torch.tensor([[[-9.0, 0, -9], [2, -9, 3], [-9, -9, -9]]])
    boxes, scores, classes = model.select(Predictions(logits, torch.arange(3.0).view(1, 3, 1)))
    found = [part.flatten().tolist() for part in (boxes, scores.logit().round(), classes)]
    assert found == ([[1, 0], [3, 0], [2, 1]] if best_only else [[1, 1], [3, 2], [2, 0]])


def test_the_two_paths_share_their_weights_and_agree(name):
    fast, plain = tiny_model(name, shaken=True), tiny_model(name, MODEL__FAST_PATH=False)
    plain.load_state_dict(fast.state_dict())
    results = []
    for model in fast, plain:
        torch.manual_seed(0)
        losses = model.train()([sample(model, 4), sample(model, 2, (70, 50), seed=1)])
        sum(losses.values()).backward()
        gradients = {key: p.grad for key, p in model.named_parameters() if p.requires_grad}
        results.append((losses, gradients))
    torch.testing.assert_close(*results, atol=2e-3, rtol=2e-3)


def test_boxes_follow_the_inputs_height_and_width(name):
    model = tiny_model(name).eval()
    item = sample(model, 0)
    same, doubled = (o["instances"] for o in model([item, item | {"height": 128, "width": 192}]))
    torch.testing.assert_close(doubled.pred_boxes.tensor[:, :4], 2 * same.pred_boxes.tensor[:, :4])


def test_the_other_kind_of_box_is_refused(name):
    model = tiny_model(name).train()
    item = sample(model, 1)
    other = RotatedBoxes(torch.ones(1, 5)) if model.box_type is Boxes else Boxes(torch.ones(1, 4))
    item["instances"].gt_boxes = other
    with pytest.raises(TypeError, match="trains on"):
        model([item])
