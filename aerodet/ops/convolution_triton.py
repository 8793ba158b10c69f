"""A convolution with its bias, shortcut and ReLU as one Triton kernel. See `convolution`.

With channels last, one row of the filter covers `span` contiguous values. So the
convolution is a matrix product, of BLOCK_P pixels by BLOCK_O outputs per program, that walks along
those spans. The sizes are not compile-time constants, so that a few builds serve a whole network.
"""

# Triton reads a parameter's annotation as its type in the kernel, so most must have none.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

_ANY_VALUE = ["pixels", "height", "out_height", "out_width", "side", "stride", "padding", "halved"]


@triton.jit(do_not_specialize=_ANY_VALUE)
def kernel(
    x, weight, bias, shortcut, out, channels, outputs, span, row_length,
    pixels, height, out_height, out_width, side, stride, padding, halved, floor,
    PADDED: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(outputs, BLOCK_O)
    pixel = tl.program_id(0) // blocks * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    p = tl.minimum(pixel, pixels - 1)
    o = tl.program_id(0) % blocks * BLOCK_O + tl.arange(0, BLOCK_O)[None, :]
    column, row, image = p % out_width, p // out_width % out_height, p // out_width // out_height
    top, left = row * stride - padding, (column * stride - padding) * channels
    corner = x + (image * height + top).to(tl.int64) * row_length + left

    total, steps = tl.zeros((BLOCK_P, BLOCK_O), tl.float32), tl.cdiv(span, BLOCK_K)
    for step in range(side * steps):
        down, k = step // steps, step % steps * BLOCK_K + tl.arange(0, BLOCK_K)
        along, inside = k[None, :], k[None, :] < span
        if PADDED:
            inside &= (top + down >= 0) & (top + down < height)
            inside &= (left + along >= 0) & (left + along < row_length)
        inputs = tl.load(corner + (down * row_length + along), inside, 0)
        filters = weight + (o * side + down) * span + k[:, None]
        total = tl.dot(inputs, tl.load(filters, (k[:, None] < span) & (o < outputs), 0), total)

    total += tl.load(bias + o, o < outputs, 0)
    if shortcut is not None:
        offset = (image * (out_height >> halved) + (row >> halved)) * (out_width >> halved)
        offset = (offset + (column >> halved)).to(tl.int64)
        total += tl.load(shortcut + offset * outputs + o, o < outputs, 0)
    result = tl.where(total < floor, floor, total).to(out.dtype.element_ty)  # NaN stays NaN
    tl.store(out + pixel.to(tl.int64) * outputs + o, result, (pixel < pixels) & (o < outputs))


def options(pixels: int, outputs: int, span: int, side: int) -> dict[str, int]:
    """Return the blocks and the launch options."""
    blocks = {"BLOCK_P": 128, "BLOCK_O": 64 if outputs <= 64 else 128}
    return blocks | {"BLOCK_K": 32 if span <= 32 else 64, "num_warps": 4, "num_stages": 3}


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    shortcut: Tensor | None,
    stride: int,
    padding: int,
    relu: bool,
) -> Tensor:
    """The tensors are channels-last."""
    (images, channels, height, width), (outputs, _, side, _) = x.shape, weight.shape
    shape = [(length + 2 * padding - side) // stride + 1 for length in (height, width)]
    size, layout = (images, outputs, *shape), torch.channels_last
    out = torch.empty(size, dtype=x.dtype, device=x.device, memory_format=layout)
    pixels, span = images * shape[0] * shape[1], side * channels
    halved = int(shortcut is not None and shortcut.shape != out.shape)
    sizes = options(pixels, outputs, span, side)
    programs = -(-pixels // sizes["BLOCK_P"]) * -(-outputs // sizes["BLOCK_O"])
    with torch.cuda.device_of(x):
        kernel[(programs,)](
            *(x, weight, bias, shortcut, out, channels, outputs, span, width * channels),
            *(pixels, height, *shape, side, stride, padding, halved, 0.0 if relu else -torch.inf),
            PADDED=padding > 0,
            **sizes,
        )
    return out
