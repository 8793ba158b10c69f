"""Deformable sampling as one Triton kernel, and its gradient as another. See `deformable`.

They are the gather, with its indices and bilinear weights computed inside the kernel: as tensors,
those of one encoder layer would be eight times the size of its values. A program takes BLOCK_Q
queries of one head of one image, since neighbouring queries read neighbouring rows. `levels` is (4,
LEVELS): the strides, heights, widths and starts.
"""

# Triton reads a parameter's annotation as its type in the kernel, so most must have none.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_VALUES_PER_PROGRAM = 1024


@triton.jit
def block(positions, queries, H: tl.constexpr, D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr):  # fmt: skip  # noqa: E501
    """Return this program's output rows, channels and row mask, and the offset of its values."""
    head, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    q, d = (
        tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None],
        tl.arange(0, BLOCK_D)[None, :],
    )
    return (image * queries + q) * H + head, d, q < queries, (image * positions * H + head) * D


@triton.jit
def axis(pixels, stride, length):
    """Return the cell before a sample, the next cell's weight, and whether each is on the map."""
    position = pixels / stride - 0.5
    low = tl.floor(position)
    first, second = (low >= 0) & (low < length), (low >= -1) & (low < length - 1)
    return tl.where(first | second, low, 0).to(tl.int32), position - low, first, second


@triton.jit
def corner(row, width, x_ok0, x_ok1, y_ok0, y_ok1, N: tl.constexpr):
    """Return the position of the N-th of a sample's four cells, and whether it is on the map."""
    return row + N % 2 + N // 2 * width, (x_ok1 if N % 2 else x_ok0) & (y_ok1 if N // 2 else y_ok0)


@triton.jit
def sample(levels, x, y, offset, valid, level, LEVELS: tl.constexpr):
    """Return the stride, the weights of the right and lower cells, and what `corner` takes."""
    stride, height = tl.load(levels + level).to(tl.float32), tl.load(levels + LEVELS + level)
    width, start = tl.load(levels + 2 * LEVELS + level), tl.load(levels + 3 * LEVELS + level)
    column, right, x_ok0, x_ok1 = axis(tl.load(x + offset, valid, 0), stride, width)
    row, lower, y_ok0, y_ok1 = axis(tl.load(y + offset, valid, 0), stride, height)
    cells = start + row * width + column, width, x_ok0 & valid, x_ok1 & valid, y_ok0, y_ok1
    return stride, right, lower, cells


@triton.jit
def forward_kernel(
    levels, values, x, y, weights, out, positions, queries,
    H: tl.constexpr, D: tl.constexpr, S: tl.constexpr, LEVELS: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    p, d, valid, first = block(positions, queries, H, D, BLOCK_Q, BLOCK_D)
    total = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    for s in range(S):
        _, right, lower, cells = sample(levels, x, y, p * S + s, valid, s * LEVELS // S, LEVELS)
        weight = tl.load(weights + p * S + s, valid, 0)
        for n in tl.static_range(4):
            cell, ok = corner(*cells, n)
            factor = weight * (right if n % 2 else 1 - right) * (lower if n // 2 else 1 - lower)
            total += factor * tl.load(values + first + (cell * H * D + d), ok & (d < D), 0)
    tl.store(out + p * D + d, total.to(out.dtype.element_ty), valid & (d < D))


@triton.jit
def backward_kernel(
    levels, values, x, y, weights, grad, d_values, d_x, d_y, d_weights, positions, queries,
    H: tl.constexpr, D: tl.constexpr, S: tl.constexpr, LEVELS: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Adds to the fp32 `d_values`, and overwrites the other three gradients."""
    p, d, valid, first = block(positions, queries, H, D, BLOCK_Q, BLOCK_D)
    incoming = tl.load(grad + p * D + d, valid & (d < D), 0).to(tl.float32)
    for s in range(S):
        stride, right, lower, cells = sample(
            levels, x, y, p * S + s, valid, s * LEVELS // S, LEVELS
        )
        weight = tl.load(weights + p * S + s, valid, 0)
        dx, dy, dweight = tl.zeros_like(weight), tl.zeros_like(weight), tl.zeros_like(weight)
        for n in tl.static_range(4):
            cell, ok = corner(*cells, n)
            across, down = right if n % 2 else 1 - right, lower if n // 2 else 1 - lower
            address, mask, factor = first + (cell * H * D + d), ok & (d < D), weight * across * down
            tl.atomic_add(
                d_values + address, factor * incoming, mask & (factor != 0), sem="relaxed"
            )
            product = tl.sum(incoming * tl.load(values + address, mask, 0), 1, keep_dims=True)
            dx += (down if n % 2 else -down) * product
            dy += (across if n // 2 else -across) * product
            dweight += across * down * product
        tl.store(d_x + p * S + s, dx * weight / stride, valid)
        tl.store(d_y + p * S + s, dy * weight / stride, valid)
        tl.store(d_weights + p * S + s, dweight, valid)


def constants(heads: int, width: int, samples: int, levels: int) -> dict[str, int]:
    """Return the compile-time arguments of both kernels."""
    block_d = triton.next_power_of_2(width)
    blocks = {"BLOCK_Q": max(1, _VALUES_PER_PROGRAM // block_d), "BLOCK_D": block_d}
    return {"H": heads, "D": width, "S": samples, "LEVELS": levels} | blocks


def launch(kernel: Any, levels: Tensor, values: Tensor, x: Tensor, *others: Tensor) -> None:
    (images, positions, heads, width), (_, queries, _, samples) = values.shape, x.shape
    sizes = constants(heads, width, samples, levels.shape[1])
    tensors = (tensor.contiguous() for tensor in (levels, values, x, *others))
    with torch.cuda.device_of(values):
        grid = triton.cdiv(queries, sizes["BLOCK_Q"]), heads, images
        kernel[grid](*tensors, positions, queries, **sizes)
