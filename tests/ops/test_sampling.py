import pytest
import torch

from aerodet.ops.deformable import sample_gather, sample_plain
from aerodet.ops.gather import gather
from aerodet.ops.pyramid import Pyramid
from aerodet.ops.roi_align import roi_align_gather, roi_align_plain

STRIDES = 4, 8, 16, 32


@pytest.fixture
def maps():
    torch.manual_seed(0)
    return [torch.randn(2, 8, 256 // s, 320 // s, requires_grad=True) for s in STRIDES]


def with_gradients(result, inputs):
    torch.manual_seed(1)
    return result, *torch.autograd.grad(result, inputs, torch.randn(result.shape).to(result))


@pytest.mark.parametrize("channels", [5, 64])
def test_gather_equals_indexing(channels):
    torch.manual_seed(0)
    table, weight = (
        torch.randn(30, channels, requires_grad=True),
        torch.randn(9, 6, requires_grad=True),
    )
    index = torch.randint(28, (9, 6), dtype=torch.int32)
    expected = (table[index] * weight[..., None]).sum(1)
    torch.testing.assert_close(
        with_gradients(gather(table, index, weight), (table, weight)),
        with_gradients(expected, (table, weight)),
    )


@pytest.mark.parametrize("channels", [5, 64])
def test_many_small_bf16_gradients_still_add_up(channels):
    table = torch.zeros(2, channels, dtype=torch.bfloat16, requires_grad=True)
    gather(table, torch.zeros(256, 16, dtype=torch.int32), torch.ones(256, 16)).sum().backward()
    assert table.grad.tolist() == [[4096] * channels, [0] * channels]


@pytest.mark.parametrize("samples", [1, 2])
def test_pooling_equals_detectron2s_operator(maps, samples):
    # Sides from 1 to 1000 px reach every level; many boxes hang over the border.
    centres, sides = torch.rand(2, 80, 2) * 400 - 40, 1000 ** torch.rand(2, 80, 1) * torch.ones(2)
    boxes = torch.cat(
        [centres, sides * (0.5 + torch.rand(2, 80, 2)), 360 * torch.rand(2, 80, 1)], -1
    )
    fast, plain = (
        with_gradients(pool(Pyramid(maps, STRIDES), boxes, 7, samples), maps)
        for pool in (roi_align_gather, roi_align_plain)
    )
    assert all(gradient.any() for gradient in plain[1:])
    torch.testing.assert_close(fast, plain, atol=1e-3, rtol=0)


@pytest.mark.parametrize("pool", [roi_align_gather, roi_align_plain])
def test_broken_boxes_do_not_bring_the_process_down(maps, pool):
    boxes = torch.tensor([9.0, 9, 8, 4, 0]).repeat(2, 15, 1)
    for row, value in enumerate([torch.nan] * 5 + [torch.inf] * 5 + [-torch.inf] * 5):
        boxes[0, row, row % 5] = value
    assert pool(Pyramid(maps, STRIDES), boxes, 7).isfinite().all()


def test_deformable_sampling_equals_grid_sample(maps):
    pyramid = Pyramid(maps, STRIDES)
    values = pyramid.table.detach().unflatten(-1, (2, 4))
    x, y = (torch.rand(2, 30, 2, 12) * (side + 80) - 40 for side in (320, 256))
    inputs = [part.requires_grad_() for part in (values, x, y, torch.rand_like(x))]
    fast, plain = (
        with_gradients(f(pyramid, *inputs), inputs) for f in (sample_gather, sample_plain)
    )
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=0)


def test_a_sample_at_a_cells_centre_reads_that_cell(maps):
    pyramid = Pyramid(maps, STRIDES)
    x, y = (torch.full((2, 1, 1, 4), place) for place in (3.5 * 8, 5.5 * 8))
    weights = torch.tensor([0.0, 1, 0, 0]).expand_as(x)
    result = sample_gather(pyramid, pyramid.table[:, :, None], x, y, weights)
    torch.testing.assert_close(result[:, 0], maps[1][:, :, 5, 3])
