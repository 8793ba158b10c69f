"""Multi-scale deformable sampling, on the gather or on `grid_sample`.

Shapes: B images, L positions of the pyramid, Q queries, H heads of d channels, and S samples per
head, ordered by level and then by point. Both functions take `values` (B, L, H, d), the samples'
`x` and `y` in pixels and their `weights`, each (B, Q, H, S), and return (B, Q, H * d). Values are
interpolated bilinearly and are zero outside the maps.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from aerodet.ops.gather import gather
from aerodet.ops.pyramid import Pyramid


def _neighbours(pixels: Tensor, stride: Tensor, length: Tensor) -> tuple[Tensor, ...]:
    """Return the cells on both sides of a sample along one axis, and their weights."""
    position = pixels / stride - 0.5
    # A diverged model must end in a non-finite loss, not in a read outside the maps.
    low = position.detach().floor().nan_to_num_(0)
    high, last, beyond = low + 1, (length - 1).float(), position - low
    low_cell, high_cell = low.clamp(min=0).minimum(last), high.clamp(min=0).minimum(last)
    weights = (1 - beyond) * (low == low_cell), beyond * (high == high_cell)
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

    # A head's own rows lie together, so that neighbouring samples share the cache.
    owners = torch.arange(batch * heads, device=x.device, dtype=torch.int32)
    first = start + positions * owners.view(batch, 1, heads, 1)
    y0, y1 = first + y0 * columns, first + y1 * columns
    upper, lower = upper * weights, lower * weights
    index = torch.cat([y0 + x0, y0 + x1, y1 + x0, y1 + x1], -1)
    weight = torch.cat([upper * left, upper * right, lower * left, lower * right], -1)
    table = values.transpose(1, 2).reshape(-1, width)
    return gather(table, index.flatten(0, 2), weight.flatten(0, 2)).view(batch, -1, heads * width)


def sample_plain(pyramid: Pyramid, values: Tensor, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Sample level by level with `grid_sample`, in fp32, then weigh and add the samples."""
    batch, _, heads, _ = values.shape
    maps = pyramid.split(values.float().transpose(1, 2).flatten(0, 1))
    places = torch.stack([x, y], -1).transpose(1, 2).flatten(0, 1).chunk(len(maps), 2)
    sampled = []
    for level, place, stride in zip(maps, places, pyramid.strides, strict=True):
        extent = place.new_tensor([level.shape[3], level.shape[2]]) * stride
        sampled.append(F.grid_sample(level, 2 * place / extent - 1, align_corners=False))
    mixed = (torch.cat(sampled, -1) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
    return mixed.unflatten(0, (batch, heads)).flatten(1, 2).transpose(1, 2)
