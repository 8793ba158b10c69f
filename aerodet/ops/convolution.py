"""A convolution with what follows it in a ResNet or an FPN: a bias, a shortcut and a ReLU.

On a GPU each of those would be another pass over the maps, and together they would take longer
than the convolution. Filters are square and have no groups or dilation. A `shortcut` has the shape
of the result, or half its height and width, and then each of its cells is added to four.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aerodet.ops.accelerator import runs_triton


def convolve_plain(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    shortcut: Tensor | None,
    stride: int,
    padding: int,
    relu: bool,
) -> Tensor:
    out = F.conv2d(x, weight, bias, stride, padding)
    if shortcut is not None:
        out += shortcut if shortcut.shape == out.shape else F.interpolate(shortcut, None, 2.0)
    return out.relu_() if relu else out


def fuses(device: torch.device) -> bool:
    """Whether convolutions run as `FusedConvolution` here: on a GPU, under autocast to bf16."""
    in_autocast = device.type == "cuda" and torch.is_autocast_enabled("cuda")
    in_bf16 = in_autocast and torch.get_autocast_dtype("cuda") == torch.bfloat16
    return in_bf16 and not torch.compiler.is_compiling() and runs_triton(device)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, *settings: Any
) -> Tensor:
    """Return what `convolve_plain` does, in the fastest way for the device."""
    if not fuses(x.device):
        return convolve_plain(x, weight, bias, shortcut, *settings)
    shortcut = None if shortcut is None else shortcut.bfloat16()
    return FusedConvolution.apply(x.bfloat16(), weight.bfloat16(), bias, shortcut, *settings)


class FusedConvolution(torch.autograd.Function):
    """The kernel of `convolution_triton`, which loads on first use, with PyTorch's gradients."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, *settings: Any
    ) -> Tensor:
        from aerodet.ops import convolution_triton

        x, weight = _channels_last(x), _channels_last(weight)
        shortcut = None if shortcut is None else _channels_last(shortcut)
        out = convolution_triton.forward(x, weight, bias.float(), shortcut, *settings)
        ctx.settings, ctx.halved = settings, shortcut is not None and shortcut.shape != out.shape
        ctx.save_for_backward(x, weight, out if settings[-1] else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, out), (stride, padding, relu) = ctx.saved_tensors, ctx.settings
        *needs_grad, has_shortcut = ctx.needs_input_grad[:4]
        grad = torch.ops.aten.threshold_backward(grad, out, 0) if relu else _channels_last(grad)
        layout = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1
        grads = torch.ops.aten.convolution_backward(
            grad, x, weight, [len(weight)], *layout, needs_grad
        )
        if ctx.halved:
            grad = F.avg_pool2d(grad, 2, divisor_override=1)
        return *grads, grad if has_shortcut else None, None, None, None


def _channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)
