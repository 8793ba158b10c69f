"""Multi-scale deformable sampling: as one kernel, on the gather or on `grid_sample`.

Shapes: B images, L positions of the pyramid, Q queries, H heads of d channels, and S samples per
head, ordered by level and then by point. Each function takes `values` (B, L, H, d), the samples'
`x` and `y` in pixels and their `weights`, each (B, Q, H, S), and returns (B, Q, H * d). Values are
interpolated bilinearly and are zero outside the maps.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from aerodet.ops.accelerator import runs_triton
from aerodet.ops.gather import gather
from aerodet.ops.pyramid import Pyramid


def sample_fast(pyramid: Pyramid, values: Tensor, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    sample = sample_fused if runs_triton(values.device) else sample_gather
    return sample(pyramid, values, x, y, weights)


def sample_fused(pyramid: Pyramid, values: Tensor, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Run the kernel of `deformable_triton`, which loads on first use."""
    layout = pyramid.layout
    levels = torch.stack([layout.strides, layout.heights, layout.widths, layout.starts])
    return _fused(levels, values, x, y, weights)


def _result_like(_: Tensor, values: Tensor, x: Tensor, *__: Tensor) -> Tensor:
    return values.new_empty(*x.shape[:2], values.shape[2] * values.shape[3])


@torch.library.custom_op("aerodet::deformable", mutates_args=())
def _fused(levels: Tensor, values: Tensor, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    from aerodet.ops.deformable_triton import forward_kernel, launch

    launch(forward_kernel, levels, values, x, y, weights, out := _result_like(levels, values, x))
    return out


@torch.library.custom_op("aerodet::deformable_backward", mutates_args=())
def _gradients(
    levels: Tensor, values: Tensor, x: Tensor, y: Tensor, weights: Tensor, grad: Tensor
) -> list[Tensor]:
    from aerodet.ops.deformable_triton import backward_kernel, launch

    total = values.new_zeros(values.shape, dtype=torch.float32)
    others = [part.new_empty(part.shape) for part in (x, y, weights)]
    launch(backward_kernel, levels, values, x, y, weights, grad, total, *others)
    return [total.to(values.dtype), *others]


_fused.register_fake(_result_like)
_gradients.register_fake(lambda *inputs: [part.new_empty(part.shape) for part in inputs[1:5]])
_fused.register_autograd(
    lambda ctx, grad: (None, *_gradients(*ctx.saved_tensors, grad)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def _neighbours(pixels: Tensor, stride: Tensor, length: Tensor) -> tuple[Tensor, ...]:
    """Return the cells on both sides of a sample along one axis, and their weights."""
    position = pixels / stride - 0.5
    # A diverged model must end in a non-finite loss, not in a read outside the maps.
    low = position.detach().floor().nan_to_num_(0)
    high, last, fraction = low + 1, (length - 1).float(), position - low
    low_cell, high_cell = low.clamp(min=0).minimum(last), high.clamp(min=0).minimum(last)
    weights = (1 - fraction) * (low == low_cell), fraction * (high == high_cell)
    return low_cell.int(), high_cell.int(), *weights


def sample_gather(
    pyramid: Pyramid, values: Tensor, x: Tensor, y: Tensor, weights: Tensor
) -> Tensor:
    """Compute each head's result as one weighted sum of 4 * S rows."""
    batch, positions, heads, width = values.shape
    layout, samples = pyramid.layout, x.shape[-1]
    stride, rows, columns, start = (
        per_level.repeat_interleave(samples // len(pyramid.strides)).repeat(heads, 1)
        for per_level in (layout.strides, layout.heights, layout.widths, layout.starts)
    )
    x0, x1, left, right = _neighbours(x, stride.float(), columns)
    y0, y1, upper, lower = _neighbours(y, stride.float(), rows)

    # A head's rows are contiguous, so that neighbouring samples share the cache.
    head_index = torch.arange(batch * heads, device=x.device, dtype=torch.int32)
    first = start + positions * head_index.view(batch, 1, heads, 1)
    y0, y1 = first + y0 * columns, first + y1 * columns
    upper, lower = upper * weights, lower * weights
    index = torch.cat([y0 + x0, y0 + x1, y1 + x0, y1 + x1], -1)
    weight = torch.cat([upper * left, upper * right, lower * left, lower * right], -1)
    table = values.transpose(1, 2).reshape(-1, width)
    return gather(table, index.flatten(0, 2), weight.flatten(0, 2)).view(batch, -1, heads * width)


def sample_plain(pyramid: Pyramid, values: Tensor, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Sample level by level with `grid_sample`, in fp32, then take the weighted sum."""
    batch, _, heads, _ = values.shape
    maps = pyramid.split(values.float().transpose(1, 2).flatten(0, 1))
    points = torch.stack([x, y], -1).transpose(1, 2).flatten(0, 1).chunk(len(maps), 2)
    sampled = []
    for level, level_points, stride in zip(maps, points, pyramid.strides, strict=True):
        extent = level_points.new_tensor([level.shape[3], level.shape[2]]) * stride
        sampled.append(F.grid_sample(level, 2 * level_points / extent - 1, align_corners=False))
    mixed = (torch.cat(sampled, -1) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
    return mixed.unflatten(0, (batch, heads)).flatten(1, 2).transpose(1, 2)
