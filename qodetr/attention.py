"""Multi-scale deformable attention. Shapes: B images, Q queries, L positions, C channels."""

import math
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from aerodet.config import positive
from aerodet.modeling.layers import LayerNorm, check_heads, xavier, zeroed
from aerodet.ops.deformable import sample_fast, sample_plain
from aerodet.ops.pyramid import Pyramid
from qodetr.config import level_strides


class Memory(NamedTuple):
    """What attention reads: the (B, L, C) `tokens` of a `pyramid`.

    `inside` (B, L) is false for padding. `canvas` (B, 1, 2) is the width and height, in pixels,
    that each image's coordinates are fractions of.
    """

    pyramid: Pyramid
    tokens: Tensor
    inside: Tensor
    canvas: Tensor


class DeformableAttention(nn.Module):
    """Each head reads a few points per level near the query's reference. With residual and norm."""

    @configurable
    def __init__(
        self, *, channels: int, heads: int, points: int, levels: int = 4, fast_path: bool = True
    ) -> None:
        super().__init__()
        check_heads(channels, heads)
        self.heads, self.points = heads, points
        self.sample = sample_fast if fast_path else sample_plain
        self.value, self.output = nn.Linear(channels, channels), nn.Linear(channels, channels)
        xavier(self)
        self.offsets = zeroed(nn.Linear(channels, 2 * heads * levels * points))
        self.weights = zeroed(nn.Linear(channels, heads * levels * points))
        self.norm = LayerNorm(channels)

        # Each head starts with its own direction, with its points 1, 2, ... units out.
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = torch.stack([angles.cos(), angles.sin()])
        radii = torch.arange(1, points + 1).repeat(levels)
        with torch.no_grad():
            self.offsets.bias.copy_(
                ((directions / directions.abs().amax(0))[..., None] * radii).flatten()
            )

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        model = cfg.MODEL.QODETR
        return {
            "channels": model.CHANNELS,
            "heads": model.NUM_HEADS,
            "points": positive("MODEL.QODETR.NUM_POINTS", model.NUM_POINTS),
            "levels": len(level_strides(cfg)),
            "fast_path": cfg.MODEL.FAST_PATH,
        }

    def forward(
        self, queries: Tensor, position: Tensor, reference: Tensor, memory: Memory
    ) -> Tensor:
        """Refine (B, Q, C) queries, whose `position` embedding helps to decide where they look.

        `reference` is in pixels: (..., Q, 2) points, around which offsets count in each level's
        cells, or (B, Q, 4) boxes, where the outermost points start on the box's edge.
        """
        with_position = queries + position
        weights = self.weights(with_position).unflatten(-1, (self.heads, -1)).float().softmax(-1)
        offsets = self.offsets(with_position).unflatten(-1, (2, self.heads, -1))
        reference = reference[..., None, None]
        if reference.shape[-3] == 2:
            unit = memory.pyramid.layout.strides.repeat_interleave(self.points).float()
        else:
            unit = reference[..., 2:, :, :] / (2 * self.points)
        x, y = (reference[..., :2, :, :] + offsets * unit).unbind(2)
        values = (self.value(memory.tokens) * memory.inside[..., None]).unflatten(
            -1, (self.heads, -1)
        )
        return self.norm(queries + self.output(self.sample(memory.pyramid, values, x, y, weights)))
