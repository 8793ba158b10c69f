"""Rotated RoIAlign over a pyramid, on the gather or on Detectron2's operator.

Both take (B, N, 5) boxes and return (B, N, size * size, C). No gradient reaches the boxes.
A bin is the mean of `samples` points along each axis.
"""

import math

import torch
from detectron2.layers import ROIAlignRotated
from torch import Tensor

from aerodet.compiling import region
from aerodet.ops.pyramid import Layout, Pyramid


def _prepare(strides: list[int], boxes: Tensor, samples: int) -> tuple[Tensor, Tensor]:
    """Return boxes that are safe to pool, and their levels.

    With two samples this is FPN's rule, 224 px at stride 16. Fewer samples read a coarser level.
    """
    # A diverged model must end in a non-finite loss, not in a read outside the maps.
    boxes = boxes.detach().float().nan_to_num(0).clamp(-1e6, 1e6)
    boxes = torch.cat([boxes[..., :2], boxes[..., 2:4].clamp(min=0), boxes[..., 4:]], -1)
    size = (boxes[..., 2] * boxes[..., 3]).sqrt()
    level = (4 + torch.log2(size / (112 * samples) + 1e-8)).floor() - math.log2(strides[0])
    return boxes, level.clamp(0, len(strides) - 1).long()


def _neighbours(position: Tensor, length: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the cells on both sides of a sample along one axis, and their weights.

    As in RoIAlign, a sample up to one cell outside the map takes the border's value.
    """
    near = (position >= -1) & (position <= length)
    position = position.clamp(min=0).minimum(length - 1)
    low = position.int()
    fraction = position - low
    return low, (low + 1).minimum(length - 1), (1 - fraction) * near, fraction * near


def roi_align_gather(pyramid: Pyramid, boxes: Tensor, size: int, samples: int = 2) -> Tensor:
    """Pool each bin as a weighted sum of rows of the pyramid's table, four for each sample."""
    rows_and_weights = _rows_and_weights(
        pyramid.layout, pyramid.strides, boxes.detach(), size, samples
    )
    pooled = pyramid.rows.gather(*rows_and_weights)
    return pooled.view(*boxes.shape[:2], size * size, pooled.shape[1])


@region
def _rows_and_weights(
    layout: Layout, strides: list[int], boxes: Tensor, size: int, samples: int
) -> tuple[Tensor, Tensor]:
    """Return the table rows that each bin reads, and their bilinear weights."""
    boxes, level = _prepare(strides, boxes, samples)
    batch, positions, level = boxes.shape[0], layout.levels.shape[0], level[..., None]
    stride, height, width = layout.strides[level], layout.heights[level], layout.widths[level]

    # The samples in a unit box, ordered by bin row, bin column, then position in the bin.
    count = size * samples
    steps = ((torch.arange(count, device=boxes.device) + 0.5) / count - 0.5).view(size, samples)
    v, u = (t.flatten() for t in torch.broadcast_tensors(steps[:, None, :, None], steps[:, None]))
    cx, cy, w, h = (boxes[..., :4] / stride).split(1, -1)
    angle = torch.deg2rad(boxes[..., 4:])
    cos, sin = angle.cos(), angle.sin()
    x0, x1, left, right = _neighbours(cx - 0.5 + w * cos * u + h * sin * v, width)
    y0, y1, upper, lower = _neighbours(cy - 0.5 - w * sin * u + h * cos * v, height)

    images = torch.arange(batch, device=boxes.device, dtype=torch.int32)[:, None, None]
    first = layout.starts[level] + images * positions
    y0, y1 = first + y0 * width, first + y1 * width
    upper, lower = upper / samples**2, lower / samples**2
    index = torch.stack([y0 + x0, y0 + x1, y1 + x0, y1 + x1], -1)
    weight = torch.stack([upper * left, upper * right, lower * left, lower * right], -1)
    terms = 4 * samples**2
    return index.view(-1, terms), weight.view(-1, terms)


def roi_align_plain(pyramid: Pyramid, boxes: Tensor, size: int, samples: int = 2) -> Tensor:
    """Pool level by level with Detectron2's `ROIAlignRotated`, which needs fp32."""
    boxes, level = _prepare(pyramid.strides, boxes, samples)
    channels = pyramid.maps[0].shape[1]
    pooled = boxes.new_zeros(*boxes.shape[:2], channels, size, size)
    for number, (features, stride) in enumerate(zip(pyramid.maps, pyramid.strides, strict=True)):
        image, query = (level == number).nonzero(as_tuple=True)
        rois = torch.cat([image[:, None], boxes[image, query]], 1)
        align = ROIAlignRotated((size, size), 1 / stride, samples)
        pooled[image, query] = align(features.float(), rois)
    return pooled.flatten(3).transpose(2, 3)
