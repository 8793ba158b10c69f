from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from detectron2.modeling import META_ARCH_REGISTRY
from torchvision.ops import generalized_box_iou

from aerodet import api
from aerodet.errors import AerodetError
from aerodet.modeling.structures import Predictions, Targets
from qodetr.attention import DeformableAttention
from qodetr.boxes import generalised_iou, to_corners
from qodetr.denoising import GroupDenoising, attention_mask
from qodetr.encoder import MaskedGroupNorm
from tests.models import sample, tiny_model


def targets_of(*counts):
    torch.manual_seed(0)
    total = sum(counts)
    boxes = torch.rand(total, 4) * torch.tensor([0.4, 0.4, 0.1, 0.1]) + torch.tensor(
        [0.3, 0.3, 0.05, 0.05]
    )
    images = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return Targets(
        boxes, torch.randint(3, (total,)), images, list(counts), torch.tensor(float(total))
    )


def encode(model, *items):
    images, sizes = model.preprocess([item["image"] for item in items])
    memory = model.encoder(model.backbone(images), sizes)
    return memory, model.query_proposals(memory)


def test_the_r50_model_has_the_expected_size():
    cfg = api.get_config("qodetr/r50_dior.yaml", ["MODEL.TIMM.WEIGHTS", ""])
    with torch.device("meta"):
        model = META_ARCH_REGISTRY.get("QODETR")(cfg)

    def linear(*widths):
        return sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))

    norm, samples = 2 * 256, 8 * 4 * 4  # heads, levels, points
    deformable = linear(256, 3 * samples) + 2 * linear(256, 256) + norm
    ffn, attention = linear(256, 2048, 256) + norm, 4 * linear(256, 256) + norm
    heads = linear(256, 20) + linear(256, 256, 256, 4)
    inputs = sum(linear(width, 256) + norm + 256 for width in (512, 1024, 2048, 9 * 2048))
    sizes = {n: sum(p.numel() for p in part.parameters()) for n, part in model.named_children()}
    assert sizes == {
        "backbone": 23_454_912,  # torchvision's ResNet-50, less its classifier and norms
        "encoder": inputs + 6 * (deformable + ffn),
        "query_proposals": linear(256, 256) + norm + 900 * 256 + heads,
        "decoder": 6 * (attention + deformable + ffn) + linear(512, 256, 256) + norm + heads,
        "denoising": 20 * 256,
    }


def test_a_level_at_stride_4_adds_tokens_with_smaller_anchors(events):
    usual, finer = (tiny_model(name) for name in ("qodetr-plus", "qodetr/plus_stride4.yaml"))
    item, sides = sample(usual, 3), []
    for model in usual, finer:
        memory, proposals = encode(model, item)
        layout = memory.pyramid.layout
        starts = layout.starts[None].long()
        tokens = proposals.tokens[0, starts]
        boxes = model.query_proposals.boxes_at(layout, memory.canvas, tokens, starts)
        sides.append(boxes[0, :, 2].tolist())
    assert memory.pyramid.shapes == [(16, 24), (8, 12), (4, 6), (2, 3), (1, 2)]
    assert sides[0] == pytest.approx([0.05, 0.1, 0.2, 0.4])
    assert sides[1] == pytest.approx([0.025, *sides[0]])
    sum(finer([item]).values()).backward()
    assert finer.encoder.projections[0].weight.grad.any()
    with pytest.raises(AerodetError, match="FINEST_STRIDE must be 4, 8, 16 or 32, not 64"):
        tiny_model("qodetr", MODEL__QODETR__FINEST_STRIDE=64)


def test_the_mask_is_equation_1():
    noisy = GroupDenoising(channels=8, classes=3, budget=7)(targets_of(2, 1))
    groups, size = 3, 4  # a group holds 2 positives and 2 negatives
    hidden = [
        [j < groups * size and (i // size != j // size or i >= groups * size) for j in range(17)]
        for i in range(17)
    ]
    assert (~attention_mask(noisy.groups, 5)).tolist() == hidden
    assert noisy.positive.tolist() == [True, True, False, False] * 3


def test_a_group_is_seen_by_no_other_and_not_by_the_matching_queries():
    model = tiny_model("qodetr", shaken=True, MODEL__QODETR__DENOISING__BUDGET=6)
    memory, proposals = encode(model, sample(model, 0))
    noisy = model.denoising(targets_of(2))
    allowed = attention_mask(noisy.groups, 20)
    content = torch.cat([noisy.content, proposals.content], 1)
    anchors = torch.cat([noisy.anchors, proposals.anchors], 1)
    before = model.decoder(memory, content, anchors, allowed)
    content[:, 5] += torch.randn(64)
    anchors[:, 5] += 0.5
    after = model.decoder(memory, content, anchors, allowed)
    changed = (after.logits - before.logits).abs().amax((0, 1, 3)) > 1e-6
    assert changed.nonzero().flatten().tolist() == [4, 5, 6, 7]
    alone = model.decoder(memory, proposals.content, proposals.anchors)
    torch.testing.assert_close(after.queries(slice(12, None)), alone, atol=1e-5, rtol=0)


def test_noise_stays_in_its_bands():
    layer = GroupDenoising(channels=8, classes=3, positive_noise=0.4, negative_noise=0.9)
    noisy = layer(targets_of(*[3] * 8))
    truth = noisy.truth.boxes
    shifts = (to_corners(noisy.anchors.sigmoid()) - to_corners(truth)) / (
        truth[..., 2:].repeat(1, 1, 2) / 2
    )
    for chosen, band in (noisy.positive, (0, 0.4)), (~noisy.positive, (0.4, 0.9)):
        moves = shifts[:, chosen]
        assert (moves.abs().min().item(), moves.abs().max().item()) == pytest.approx(band, abs=0.01)
        assert (moves > 0).float().mean() == pytest.approx(0.5, abs=0.05)
    own = (noisy.content == layer.embedding(noisy.truth.classes)).all(-1)
    assert own.float().mean() == pytest.approx(0.75 + 0.25 / 3, abs=0.04)


@pytest.mark.parametrize(("counts", "queries"), [((2000, 1), 200), ((30, 2), 180), ((0, 0), 200)])
def test_denoising_keeps_to_its_budget(counts, queries):
    noisy = GroupDenoising(channels=8, classes=3)(targets_of(*counts))
    assert noisy.content.shape == (2, queries, 8)


def test_only_positives_learn_a_box_and_negatives_learn_the_background():
    model = tiny_model("qodetr", MODEL__QODETR__DENOISING__BUDGET=2)
    noisy = model.denoising(replace(targets_of(2, 1), classes=torch.tensor([1, 1, 1])))
    logits = torch.zeros(1, 2, 4, 3, requires_grad=True)
    boxes = torch.full((1, 2, 4, 4), 0.4, requires_grad=True)
    sum(model.criterion.denoising_losses(Predictions(logits, boxes), noisy).values()).backward()
    assert boxes.grad[0].any(-1).tolist() == [
        [True, True, False, False],
        [True, False, False, False],
    ]
    assert (-logits.grad[0, ..., 1].sign()).tolist() == [[1, 1, -1, -1], [1, 0, -1, 0]]


@pytest.mark.parametrize("cascade", [True, False])
def test_the_next_layers_loss_reaches_an_offset_only_with_cascade_refinement(cascade):
    settings = {"MODEL__QODETR__CASCADE_REFINEMENT": cascade, "MODEL__QODETR__DECODER_LAYERS": 3}
    model, offsets = tiny_model("qodetr", shaken=True, **settings), []
    model.decoder.offsets.register_forward_hook(lambda _, __, offset: offsets.append(offset))
    memory, proposals = encode(model, sample(model, 0))
    boxes = model.decoder(memory, proposals.content, proposals.anchors).boxes
    gradients = torch.autograd.grad((boxes[2] - 0.5).abs().sum(), offsets, materialize_grads=True)
    assert [bool(gradient.any()) for gradient in gradients] == [False, cascade, True]
    torch.testing.assert_close(boxes[1], torch.sigmoid(offsets[1] + boxes[0].logit()))  # Eq. 3


@pytest.mark.parametrize("generation", [True, False])
def test_qpg_ranks_by_class_and_keeps_the_content_static(generation):
    model = tiny_model("qodetr", shaken=True, MODEL__QODETR__QUERY_PROPOSAL_GENERATION=generation)
    _, proposals = encode(model, sample(model, 0), sample(model, 0, seed=1))
    assert proposals.logits.shape[-1] == (3 if generation else 1)
    best = proposals.logits.amax(-1).topk(20).values
    torch.testing.assert_close(proposals.predictions.logits.amax(-1), best, atol=1e-3, rtol=0)
    assert torch.equal(*proposals.content) == generation
    assert not proposals.anchors.requires_grad


def test_padding_changes_nothing_after_the_backbone():
    model = tiny_model("qodetr", shaken=True).eval()
    shapes, sizes = model.backbone.output_shape(), torch.tensor([[96.0, 64]])
    padded = {
        n: torch.randn(1, s.channels, 160 // s.stride, 224 // s.stride) for n, s in shapes.items()
    }
    tight = {n: padded[n][..., : 64 // s.stride, : 96 // s.stride] for n, s in shapes.items()}
    results = []
    for features in tight, padded:
        memory = model.encoder(features, sizes)
        proposals = model.query_proposals(memory)
        results.append(model.decoder(memory, proposals.content, proposals.anchors))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_masked_group_norm_is_group_norm_of_the_real_tokens():
    torch.manual_seed(0)
    tokens, inside = 3 * torch.randn(2, 10, 8) + 1, (torch.arange(10) < 6).expand(2, 10)
    expected = torch.nn.functional.group_norm(tokens[:, :6].mT, 2).mT
    torch.testing.assert_close(MaskedGroupNorm(2, 8)(tokens, inside)[:, :6], expected)


@pytest.mark.parametrize("place", [(40.0, 24.0), (40.0, 24.0, 16.0, 8.0)])
def test_the_points_start_around_the_query(place):
    model, layer, seen = (
        tiny_model("qodetr"),
        DeformableAttention(channels=64, heads=4, points=2),
        [],
    )
    memory, _ = encode(model, sample(model, 0))
    layer.sample = lambda _, __, x, y, ___: seen.extend([x, y]) or torch.zeros(1, 1, 64)
    layer(torch.randn(1, 1, 64), torch.zeros(64), torch.tensor([[place]]), memory)
    rightward = (seen[0][0, 0, 0] - 40).tolist()
    assert rightward == ([8, 16, 16, 32, 32, 64, 64, 128] if len(place) == 2 else [4, 8] * 4)
    assert seen[1][0, 0, 0].tolist() == [24] * 8


def test_giou_equals_torchvisions():
    a, b = targets_of(40).boxes.chunk(2)
    expected = generalized_box_iou(to_corners(a), to_corners(b))
    torch.testing.assert_close(generalised_iou(a[:, None], b), expected)
