"""Computing a backbone's frozen norms, shortcuts and ReLUs inside its convolutions.

The result and the state dict stay the same.
"""

from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise
from typing import Any, Self

import torch
from timm.layers.norm_act import FrozenBatchNormAct2d
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from aerodet.compiling import region
from aerodet.modeling.replay import keep_alive, may_cache
from aerodet.ops.convolution import convolve
from aerodet.torch_private import version


def versions(tensors: Iterable[Tensor]) -> tuple[tuple[int, int], ...]:
    """Return a key that changes when a tensor is moved or written to, except by an optimiser."""
    return tuple((t.data_ptr(), version(t)) for t in tensors)


class FoldedNorm(FrozenBatchNorm2d):
    """A frozen norm that only holds its parameters. The `FoldingConv` before it applies them.

    Attributes:
        activation: the activation, if the norm includes one, as in a MobileNet.
    """

    activation: nn.Module | None

    def __init__(self, norm: Any) -> None:
        super().__init__(len(norm.weight), norm.eps)
        self.load_state_dict(norm.state_dict())
        self.register_module("activation", getattr(norm, "act", None))

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x) if self.activation else x


class FoldingConv(nn.Conv2d):
    """A convolution that applies the frozen norm after it to its weights, not to its outputs.

    Attributes:
        relu: whether it also applies the ReLU after the norm.
    """

    def __init__(self, conv: nn.Conv2d, norm: FoldedNorm) -> None:
        names = "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"
        super().__init__(
            **{name: getattr(conv, name) for name in (*names, "groups")}, bias=False, device="meta"
        )
        self.weight, self.relu = conv.weight, False
        self._norm = (norm,)  # in a tuple, so that the state dict keeps timm's names
        self._cache: dict[str, tuple[Hashable, Any]] = {}

    @property
    def is_simple(self) -> bool:
        """Whether `convolve` can compute it."""
        square = all(len(set(pair)) == 1 for pair in (self.kernel_size, self.stride, self.padding))
        return square and self.groups == 1 and self.dilation == (1, 1)

    def train(self, mode: bool = True) -> Self:
        self._cache.clear()
        return super().train(mode)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        in_autocast = torch.is_autocast_enabled(x.device.type)
        weight, bias = self._folded(
            torch.get_autocast_dtype(x.device.type) if in_autocast else x.dtype
        )
        if not (self.relu or self.is_simple):
            return self._conv_forward(x, weight, bias)
        return convolve(x, weight, bias, shortcut, self.stride[0], self.padding[0], self.relu)

    def _folded(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        (norm,) = self._norm

        def factors() -> tuple[Tensor, Tensor]:
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            return scale[:, None, None, None], norm.bias - norm.running_mean * scale

        def scaled() -> Tensor:
            return (self.weight * scale).to(dtype)

        if not may_cache(self.weight):
            scale, bias = factors()
            return scaled(), bias
        state = versions(norm.buffers()), torch.is_inference_mode_enabled()
        scale, bias = self._cached("factors", state, factors)
        if self.weight.requires_grad and (self.training or torch.is_grad_enabled()):
            return scaled(), bias
        return self._cached("weight", (state, dtype, versions([self.weight])), scaled), bias

    def _cached(self, name: str, state: Hashable, make: Callable[[], Any]) -> Any:
        if name not in self._cache or self._cache[name][0] != state:
            self._cache[name] = state, make()
        return keep_alive(self._cache[name][1])


class FoldedBlock(nn.Module):
    """Replaces one of timm's residual blocks. Its last convolution adds the shortcut."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.downsample: nn.Module | None
        self.register_module("downsample", None)
        for name, child in block.named_children():
            self.add_module(name, child)
        self._convs = [child for child in block.children() if isinstance(child, FoldingConv)]
        for conv in self._convs:
            conv.relu = True

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.downsample is None else self.downsample(x)
        for conv in self._convs[:-1]:
            x = conv(x)
        return self._convs[-1](x, shortcut)


class StemPool(nn.MaxPool2d):
    """Compiled, it does not write the 64-bit indices that PyTorch's kernel always does."""

    @region
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


def _is_simple(layer: nn.Module) -> bool:
    if isinstance(layer, FoldingConv):
        return layer.is_simple
    return type(layer) in (FoldedNorm, nn.ReLU, nn.Identity)


def fold_frozen_norms(network: nn.Module) -> None:
    """Fold each frozen norm of a ResNet or MobileNet into the convolution declared before it."""
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            frozen = type(norm) in (FrozenBatchNorm2d, FrozenBatchNormAct2d)
            if frozen and type(conv) is nn.Conv2d and conv.bias is None:
                folded = FoldedNorm(norm)
                setattr(parent, conv_name, FoldingConv(conv, folded))
                setattr(parent, norm_name, folded)
    if hasattr(network, "maxpool"):
        _fold_resnet(network)


def _fold_resnet(resnet: Any) -> None:
    """Also fold ReLUs and shortcuts, in the stem and in blocks that have no other layers."""
    if all(map(_is_simple, (resnet.conv1, resnet.bn1, resnet.act1))):
        resnet.conv1.relu, resnet.act1 = True, nn.Identity()
    if type(pool := resnet.maxpool) is nn.MaxPool2d:
        resnet.maxpool = StemPool(pool.kernel_size, pool.stride, pool.padding)
    for stage in resnet.children():
        for name, block in list(stage.named_children()):
            layers = (layer for key, layer in block.named_children() if key != "downsample")
            if type(block) in (BasicBlock, Bottleneck) and all(map(_is_simple, layers)):
                setattr(stage, name, FoldedBlock(block))
