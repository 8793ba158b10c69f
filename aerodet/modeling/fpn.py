"""Feature pyramid networks: Detectron2's with fused convolutions, and a light one."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from detectron2.modeling import FPN, Backbone
from torch import Tensor, nn

from aerodet.ops.convolution import convolve


class FusedFPN(FPN):
    """Adds the coarser level inside each lateral convolution. Only for sums, without norms."""

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        stages, merged, levels = self.bottom_up(images), None, list[Tensor]()
        parts = zip(self.in_features[::-1], self.lateral_convs, self.output_convs, strict=True)
        for name, lateral, output in parts:
            merged = _run(lateral, stages[name], merged)
            levels.insert(0, _run(output, merged))
        if self.top_block is not None:
            levels += self.top_block(levels[-1])
        return dict(zip(self._out_features, levels, strict=True))


def _run(conv: Any, x: Tensor, coarser: Tensor | None = None) -> Tensor:
    return convolve(x, conv.weight, conv.bias, coarser, 1, conv.padding[0], False)


class LightFPN(Backbone):
    """An FPN with a residual depthwise-separable block in place of each 3x3 convolution.

    A light backbone's fine levels are only a few layers deep. So each level passes its block's
    output down, not its input, and the finest has been through all the blocks.
    """

    def __init__(self, bottom_up: Backbone, in_features: Sequence[str], channels: int) -> None:
        super().__init__()
        self.bottom_up, self.in_features = bottom_up, list(in_features)
        shapes = [bottom_up.output_shape()[name] for name in in_features]
        self.laterals = nn.ModuleList(_normalised(shape.channels, channels) for shape in shapes)
        self.blocks = nn.ModuleList(_separable(channels) for _ in shapes)
        self._out_feature_strides = {f"p{s.stride.bit_length() - 1}": s.stride for s in shapes}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, channels)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        stages, levels = self.bottom_up(images), list[Tensor]()
        parts = zip(self.in_features, self.laterals, self.blocks, strict=True)
        for name, lateral, block in reversed(list(parts)):
            merged = lateral(stages[name])
            if levels:
                merged = merged + F.interpolate(levels[0], scale_factor=2.0)
            levels.insert(0, merged + block(merged))
        return dict(zip(self._out_features, levels, strict=True))

    @property
    def size_divisibility(self) -> int:
        return self.bottom_up.size_divisibility


def _normalised(inputs: int, outputs: int) -> nn.Sequential:
    """A MobileNet's stages differ tenfold in magnitude. Without norms, one drowns the others."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs))


def _separable(channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, channels, 5, padding=2, groups=channels),
        _normalised(channels, channels),
        nn.ReLU(True),
        nn.Conv2d(channels, channels, 1),
    )
