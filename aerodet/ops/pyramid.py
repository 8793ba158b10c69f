"""A feature pyramid, as maps and as one flat table."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from aerodet.ops.gather import SharedTable


class Layout(NamedTuple):
    """Where the levels lie in a table of L positions. It depends on the maps' shapes alone.

    Per level: `strides`, `heights`, `widths` and `starts`, its first position in the table.
    Per position: `levels`, and `centres` (L, 2) in pixels.
    """

    strides: Tensor
    heights: Tensor
    widths: Tensor
    starts: Tensor
    levels: Tensor
    centres: Tensor


# A CUDA graph goes on reading a layout's memory after the cache has dropped it.
_in_graphs: list[Layout] = []


def _layout(levels: tuple[tuple[int, int, int], ...], device: torch.device) -> Layout:
    """In an export the heights and widths are symbols, so each becomes a separate tensor."""
    strides, heights, widths = (
        torch.cat([torch.full((1,), value, dtype=torch.int32) for value in column])
        for column in zip(*levels, strict=True)
    )
    counts = heights * widths
    centres, level_index = [], []
    for number, (stride, height, width) in enumerate(levels):
        y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        centres.append((torch.stack([x, y], -1).flatten(0, 1) + 0.5) * stride)
        level_index.append(torch.full((height * width,), number))
    starts = counts.cumsum(0, dtype=torch.int32) - counts
    parts = strides, heights, widths, starts, torch.cat(level_index), torch.cat(centres)
    return Layout(*(part.to(device) for part in parts))


_cached_layout = lru_cache(maxsize=16)(torch.inference_mode(False)(_layout))


class Pyramid:
    """(B, C, H, W) feature maps from fine to coarse, with their strides in pixels."""

    def __init__(self, maps: Sequence[Tensor], strides: Sequence[int]) -> None:
        self.maps, self.strides = list(maps), list(strides)
        self.shapes = [(level.shape[2], level.shape[3]) for level in maps]
        levels = tuple((s, *shape) for s, shape in zip(strides, self.shapes, strict=True))
        build = _layout if torch.compiler.is_exporting() else _cached_layout
        self.layout = build(levels, maps[0].device)
        if maps[0].is_cuda and torch.cuda.is_current_stream_capturing():
            _in_graphs.append(self.layout)

    @cached_property
    def table(self) -> Tensor:
        """All positions of all levels, (B, L, C), level by level and row by row."""
        return torch.cat([level.flatten(2).transpose(1, 2) for level in self.maps], 1)

    @cached_property
    def rows(self) -> SharedTable:
        """The table as (B * L, C), for pooling from."""
        return SharedTable(self.table.flatten(0, 1))

    def split(self, values: Tensor) -> list[Tensor]:
        """Turn (B, L, C) values back into (B, C, H, W) maps."""
        parts = values.split([height * width for height, width in self.shapes], 1)
        return [
            part.transpose(1, 2).unflatten(2, shape)
            for part, shape in zip(parts, self.shapes, strict=True)
        ]

    def inside(self, sizes: Tensor) -> Tensor:
        """Return (B, L): which positions cover some of their image, given (B, 2) as (w, h)."""
        layout = self.layout
        origins = layout.centres - layout.strides[layout.levels, None] / 2
        return (origins < sizes[:, None]).all(-1)
