"""From the backbone's maps to levels of encoded tokens.

Shapes: B images, L positions, C channels. Padding affects no real token, not even via a norm.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from aerodet.compiling import region
from aerodet.config import positive
from aerodet.errors import AerodetError
from aerodet.modeling.layers import FeedForward, sine_embedding, xavier
from aerodet.ops.pyramid import Pyramid
from qodetr.attention import DeformableAttention, Memory
from qodetr.config import level_strides

_NAMES = {4: "res2", 8: "res3", 16: "res4", 32: "res5"}
_NORM_GROUPS = 32


class MaskedGroupNorm(nn.GroupNorm):
    """GroupNorm of (B, L, C) tokens, whose statistics leave out the padding."""

    @region
    def forward(self, tokens: Tensor, inside: Tensor) -> Tensor:  # type: ignore[override]
        weight = (inside / inside.sum(1, keepdim=True))[..., None]

        def group_means(values: Tensor) -> Tensor:
            means = (values * weight).sum(1, keepdim=True).unflatten(-1, (self.num_groups, -1))
            return means.mean(-1, keepdim=True).expand_as(means).flatten(2)

        centred = tokens - group_means(tokens)
        return centred * (self.weight * (group_means(centred**2) + self.eps).rsqrt()) + self.bias


class EncoderLayer(nn.Module):
    def __init__(self, attention: DeformableAttention, feed_forward: FeedForward) -> None:
        super().__init__()
        self.attention, self.feed_forward = attention, feed_forward
        xavier(feed_forward)

    @region
    def forward(self, memory: Memory, position: Tensor) -> Tensor:
        tokens = self.attention(memory.tokens, position, memory.pyramid.layout.centres, memory)
        return self.feed_forward(tokens)


class Encoder(nn.Module):
    """Projects the `inputs` to C channels, adds a level from the last, and runs the layers."""

    @configurable
    def __init__(
        self,
        *,
        inputs: dict[str, ShapeSpec],
        channels: int,
        canvas: int,
        layers: Sequence[EncoderLayer],
    ) -> None:
        super().__init__()
        if channels < 1 or channels % _NORM_GROUPS:
            raise AerodetError(f"MODEL.QODETR.CHANNELS must be a multiple of {_NORM_GROUPS}.")
        self.canvas, self.in_features, shapes = canvas, list(inputs), list(inputs.values())
        self.strides = [*(shape.stride for shape in shapes), 2 * shapes[-1].stride]
        self.projections = nn.ModuleList(nn.Conv2d(s.channels, channels, 1) for s in shapes)
        self.extra_level = nn.Conv2d(shapes[-1].channels, channels, 3, stride=2)
        self.norms = nn.ModuleList(MaskedGroupNorm(_NORM_GROUPS, channels) for _ in self.strides)
        xavier(self)
        self.level_embedding = nn.Parameter(torch.randn(len(self.strides), channels))
        self.layers = nn.ModuleList(layers)

    @classmethod
    def from_config(cls, cfg: CfgNode, shapes: dict[str, ShapeSpec]) -> dict[str, Any]:
        model, names = cfg.MODEL.QODETR, [_NAMES[stride] for stride in level_strides(cfg)[:-1]]
        return {
            "inputs": {name: shapes[name] for name in names},
            "channels": model.CHANNELS,
            "canvas": positive("MODEL.QODETR.CANVAS", model.CANVAS),
            "layers": [
                EncoderLayer(DeformableAttention(cfg), FeedForward(model.CHANNELS, model.FFN_DIM))
                for _ in range(positive("MODEL.QODETR.ENCODER_LAYERS", model.ENCODER_LAYERS))
            ],
        }

    def canvas_of(self, sizes: Tensor) -> Tensor:
        """Return `Memory.canvas` for images of (B, 2) sizes."""
        return sizes.clamp(min=self.canvas)[:, None]

    def forward(self, features: dict[str, Tensor], sizes: Tensor) -> Memory:
        """Encode the backbone's maps of images with (B, 2) unpadded widths and heights `sizes`."""
        maps = [features[name] for name in self.in_features]
        top = Pyramid(maps[-1:], self.strides[-2:-1])
        (real,) = top.split(top.inside(sizes)[..., None])
        levels = [project(level) for project, level in zip(self.projections, maps, strict=True)]
        # Left to pad a map of one cell itself, oneDNN's bf16 convolution leaves part of its weight
        # gradient uninitialised.
        extra = self.extra_level(F.pad(maps[-1] * real, (1, 1, 1, 1)))
        pyramid = Pyramid([*levels, extra], self.strides)

        inside, counts = pyramid.inside(sizes), [h * w for h, w in pyramid.shapes]
        parts = zip(
            self.norms, pyramid.table.split(counts, 1), inside.split(counts, 1), strict=True
        )
        tokens = torch.cat([norm(level, mask) for norm, level, mask in parts], 1)
        tokens = tokens.to(pyramid.table.dtype)
        memory = Memory(pyramid, tokens, inside, self.canvas_of(sizes))

        width = tokens.shape[-1] // 2
        position = sine_embedding(pyramid.layout.centres / memory.canvas, width, temperature=20)
        by_level = self.level_embedding.index_select(0, pyramid.layout.levels)
        position = (position + by_level).to(tokens.dtype)
        for layer in self.layers:
            # Within a region, PyTorch 2.11 gets `_replace` wrong.
            memory = memory._replace(tokens=layer(memory, position))
        return memory
