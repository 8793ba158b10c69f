"""Computing a ResNet's frozen norms inside its convolutions, with the same state dict."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.cuda import is_current_stream_capturing
from torchvision.ops import FrozenBatchNorm2d


def versions(tensors: Iterable[Tensor]) -> tuple[tuple[int, int], ...]:
    """Return what changes when any of the tensors is moved or written to, but by an optimiser."""
    return tuple((t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors)


class FoldedNorm(FrozenBatchNorm2d):
    """A frozen norm that only holds its numbers. The `FoldingConv` before it applies them."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class FoldingConv(nn.Conv2d):
    """A convolution that scales its few weights by a frozen norm, instead of its many outputs."""

    def __init__(self, conv: nn.Conv2d, norm: FoldedNorm) -> None:
        names = "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"
        super().__init__(
            **{name: getattr(conv, name) for name in (*names, "groups")}, bias=False, device="meta"
        )
        self.weight = conv.weight
        self._norm = (norm,)  # in a tuple, so that the state dict keeps timm's names
        self._kept: tuple[Any, ...] = (None,)

    def train(self, mode: bool = True) -> Self:
        self._kept = (None,)
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        learning = self.training or torch.is_grad_enabled()
        # A CUDA graph would go on reading kept weights after they have been dropped.
        if (
            learning
            or torch.compiler.is_compiling()
            or (x.is_cuda and is_current_stream_capturing())
        ):
            return self._conv_forward(x, *self._folded())
        # In inference the folded weights are kept, in the type that the convolution computes in.
        lowered = torch.is_autocast_enabled(x.device.type)
        dtype = torch.get_autocast_dtype(x.device.type) if lowered else x.dtype
        state = dtype, versions([self.weight, *self._norm[0].buffers()])
        if self._kept[0] != state:
            self._kept = state, *(part.to(dtype) for part in self._folded())
        return self._conv_forward(x, *self._kept[1:])

    def _folded(self) -> tuple[Tensor, Tensor]:
        (norm,) = self._norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return self.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale


def fold_frozen_norms(resnet: nn.Module) -> None:
    """Fold each frozen norm of a ResNet into the convolution that is declared just before it."""
    for parent in list(resnet.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and conv.bias is None and type(norm) is FrozenBatchNorm2d:
                folded = FoldedNorm(conv.out_channels, norm.eps)
                folded.load_state_dict(norm.state_dict())
                setattr(parent, conv_name, FoldingConv(conv, folded))
                setattr(parent, norm_name, folded)
