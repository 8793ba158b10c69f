"""The decoder's steps against cases worked by hand, and against the paper's sizes."""

import math
from contextlib import nullcontext

import pytest
import torch
from detectron2.modeling import META_ARCH_REGISTRY
from torch.utils.flop_counter import FlopCounterMode

from aerodet import api
from aerodet.ops.pyramid import Pyramid
from aerodet.ops.roi_align import roi_align_gather, roi_align_plain
from igoformer.decoder import Stage
from igoformer.interaction import CrossAttention, GeometryAugmentation, MultiGroupInteraction


def close(actual, expected):
    torch.testing.assert_close(actual, torch.tensor(expected).float(), atol=1e-3, rtol=0)


def test_the_whole_query_generates_two_filters_per_group():
    layer = CrossAttention(8, 2, 1, ["MDI", "IGA"])
    assert layer.generate.weight.shape == (2 * 8 * 4, 8)  # C to 2 * C * d
    seen = []
    for step in layer.steps:
        step.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    with torch.no_grad():
        layer.generate.weight.zero_()[:, 7] = torch.arange(64)
        layer.generate.bias.zero_()
    layer(torch.tensor([[[0.0] * 7 + [2]]]), torch.arange(8.0).view(1, 1, 1, 8))
    (rois, first), (_, second) = seen
    close(rois, [[[[0, 1, 2, 3]], [[4, 5, 6, 7]]]])
    # The query's last channel reaches the first group's filters too.
    close(first, [list(range(0, 64, 2))])
    close(second, [list(range(64, 128, 2))])


def test_mdi_filters_each_group_by_itself():
    rois = torch.tensor([[[[1.0, 2, 3]], [[1, 2, 3]]]])
    shift = [[0.0, 1, 0], [0, 0, 1], [1, 0, 0]]  # gives (3, 1, 2)
    sum_last = [[0.0, 0, 1], [0, 0, 1], [0, 0, 1]]  # gives (0, 0, 6)
    result = MultiGroupInteraction(2, 3)(rois, torch.tensor([shift, sum_last]).view(1, -1))
    # Normalised: (1, -1, 0) / sqrt(2/3) and (-2, -2, 4) / sqrt(8).
    close(result, [[[[math.sqrt(1.5), 0, 0]], [[0, 0, math.sqrt(2)]]]])


def test_iga_adds_the_filtered_embedding_of_the_correlations():
    layer = GeometryAugmentation(1, 4, 2)
    # The four positions lie at a quarter and three quarters of a period in y and in x.
    close(layer.position, [[1, 0, 1, 0], [1, 0, -1, 0], [-1, 0, 1, 0], [-1, 0, -1, 0]])
    rois = torch.tensor([0.0, 0, 0, 1]).expand(1, 1, 4, 4)
    with torch.no_grad():
        layer.project_a.weight.copy_(torch.eye(4))
        layer.project_b.weight.copy_(math.log(2) * torch.eye(4))
        layer.embed.weight.copy_(9 * torch.eye(4))
        layer.embed.bias.zero_()
    # p[0]·p[j] is (3, 1, 1, -1). Times ln 2 over sqrt(4), the softmax is (4, 2, 2, 1) / 9.
    close(layer.correlations(rois)[0, 0, 0], [4 / 9, 2 / 9, 2 / 9, 1 / 9])
    double_first = torch.diag(torch.tensor([2.0, 1, 1, 1]))
    # (4, 2, 2, 1) becomes (8, 2, 2, 1); plus r it is (8, 2, 2, 2), normalised (3, -1, -1, -1) / √3.
    close(layer(rois, double_first.view(1, -1))[0, 0, 0], [math.sqrt(3), 0, 0, 0])


def test_one_linear_layer_joins_all_groups_into_the_query():
    layer = CrossAttention(8, 2, 1, ["MDI"])
    layer.steps[0].forward = lambda rois, _: rois
    with torch.no_grad():
        layer.join.weight.zero_()[:4] = 1  # the first four outputs sum both groups
        layer.join.bias.zero_()
    query = torch.tensor([[[1.0, 1, -1, -1, 0, 0, 0, 0]]])
    # (8, 8, 8, 8, 0, ...) normalises to (1, 1, 1, 1, -1, ...), and ReLU drops the rest. With the
    # query that is (2, 2, 0, ...), which has mean 1/2 and deviation √3/2.
    close(layer(query, torch.ones(1, 1, 1, 8)), [[[3**0.5] * 2 + [-(3**-0.5)] * 6]])


def test_a_stage_agrees_between_the_two_paths():
    torch.manual_seed(0)
    stage = Stage(api.get_config("igoformer"))
    torch.nn.init.normal_(stage.deltas.weight, std=0.01)
    maps = [torch.randn(1, 256, 128 // s, 128 // s, requires_grad=True) for s in (4, 8, 16, 32)]
    queries = torch.randn(1, 12, 256, requires_grad=True)
    boxes = torch.rand(1, 12, 5) * torch.tensor([128, 128, 200, 150, 360])
    results = []
    for pool in roi_align_gather, roi_align_plain:
        refined, found = stage(queries, boxes, pool(Pyramid(maps, (4, 8, 16, 32)), boxes, 7))
        total = refined[..., ::2].mean() + found.logits.mean() + found.boxes.mean()
        results.append(
            (refined, found, torch.autograd.grad(total, [queries, *maps, *stage.parameters()]))
        )
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


def cost_of(config):
    """Millions of parameters and GMACs at 1024 px, as the paper counts them: on the plain path."""
    cfg = api.get_config(config, ["MODEL.FAST_PATH", False, "MODEL.TIMM.WEIGHTS", ""])
    with torch.device("meta"):
        model = META_ARCH_REGISTRY.get("IGOFormer")(cfg).eval()
    model.decoder.pool = lambda _, boxes, size: boxes.new_empty(*boxes.shape[:2], size**2, 256)
    images, sizes = torch.empty(1, 3, 1024, 1024, device="meta"), torch.empty(1, 2, device="meta")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.all_stages(images, sizes)
    return sum(p.numel() for p in model.parameters()) / 1e6, counter.get_total_flops() / 2e9


@pytest.mark.parametrize(
    ("row", "parameters", "gmacs"),
    [
        ("table6_m1", 259, 314),
        ("table6_m2", 157, 245),
        ("table6_m4", 106, 211),
        ("full", 81.06, 193),
        ("table6_m16", 68.41, 184),
        ("table6_m32", 62.09, None),  # the paper's 72 is less than the backbone alone
    ],
)
def test_table_vi(row, parameters, gmacs, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # not for meta tensors
    ours = cost_of(f"igoformer/ablations/{row}.yaml")
    assert ours[0] == pytest.approx(parameters, rel=0.005)
    assert gmacs is None or ours[1] == pytest.approx(gmacs, rel=0.02)
