"""Detectron2's FPN with fewer passes over its maps."""

from typing import Any

from detectron2.modeling import FPN
from torch import Tensor

from aerodet.ops.convolution import convolve


class FusedFPN(FPN):
    """Each lateral convolution adds the coarser level itself. For sums, and without norms."""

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
