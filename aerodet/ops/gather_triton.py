"""The gather's Triton kernels. Each function mirrors the one of its name in `gather_torch`.

A program handles BLOCK_P of the P results, with all C channels, and sums in fp32.
"""

# Triton reads a parameter's annotation as its type in the kernel, so most must have none.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_VALUES_PER_PROGRAM = 2048


@triton.jit
def block(count, C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    """Return this program's results and channels, and which of them exist."""
    p = tl.program_id(0).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)
    c = tl.arange(0, BLOCK_C)[None, :]
    return p, c, p < count, (p < count)[:, None] & (c < C)


@triton.jit
def forward_kernel(
    table, index, weight, out, count,
    K: tl.constexpr, C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    p, c, live, mask = block(count, C, BLOCK_P, BLOCK_C)
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for k in range(K):
        row = tl.load(index + p * K + k, live, 0).to(tl.int64)[:, None]
        share = tl.load(weight + p * K + k, live, 0).to(tl.float32)[:, None]
        total += share * tl.load(table + row * C + c, mask, 0).to(tl.float32)
    tl.store(out + p[:, None] * C + c, total.to(out.dtype.element_ty), mask)


@triton.jit
def table_gradient_kernel(
    grad, index, weight, out, count,
    K: tl.constexpr, C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    BLOCK_K: tl.constexpr = triton.next_power_of_2(K)
    p, c, live, mask = block(count, C, BLOCK_P, BLOCK_C)
    incoming = tl.load(grad + p[:, None] * C + c, mask, 0).to(tl.float32)
    # A small box's taps mostly fall on the same rows. The first on each adds for all of them.
    taps = tl.arange(0, BLOCK_K)[None, :]
    rows = tl.load(index + p[:, None] * K + taps, live[:, None] & (taps < K), -1)
    shares = tl.load(weight + p[:, None] * K + taps, live[:, None] & (taps < K), 0).to(tl.float32)
    for k in range(K):
        row = tl.load(index + p * K + k, live, 0)[:, None]
        share = tl.sum(tl.where(rows == row, shares, 0), 1, keep_dims=True)
        first = tl.min(tl.where(rows == row, taps, K), 1, keep_dims=True) == k
        adds = mask & first & (share != 0)
        tl.atomic_add(out + row.to(tl.int64) * C + c, share * incoming, adds, sem="relaxed")


@triton.jit
def weight_gradient_kernel(
    grad, index, table, out, count,
    K: tl.constexpr, C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    p, c, live, mask = block(count, C, BLOCK_P, BLOCK_C)
    incoming = tl.load(grad + p[:, None] * C + c, mask, 0).to(tl.float32)
    for k in range(K):
        row = tl.load(index + p * K + k, live, 0).to(tl.int64)[:, None]
        values = tl.load(table + row * C + c, mask, 0).to(tl.float32)
        tl.store(out + p * K + k, tl.sum(incoming * values, 1), live)


def constants(taps: int, channels: int) -> dict[str, int]:
    """Return the compile-time arguments of the three kernels."""
    block_c = triton.next_power_of_2(channels)
    block_p = max(1, _VALUES_PER_PROGRAM // block_c)
    return {"K": taps, "C": channels, "BLOCK_P": block_p, "BLOCK_C": block_c}


def _launch(kernel: Any, rows: Tensor, index: Tensor, other: Tensor, out: Tensor) -> Tensor:
    count, taps = index.shape
    sizes, inputs = constants(taps, rows.shape[1]), (t.contiguous() for t in (rows, index, other))
    if count:
        with torch.cuda.device_of(out):
            kernel[(triton.cdiv(count, sizes["BLOCK_P"]),)](*inputs, out, count, **sizes)
    return out


def forward(table: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    out = table.new_empty(len(index), table.shape[1])
    return _launch(forward_kernel, table, index, weight, out)


def add_table_gradient(total: Tensor, grad: Tensor, index: Tensor, weight: Tensor) -> None:
    _launch(table_gradient_kernel, grad, index, weight, total)


def weight_gradient(grad: Tensor, table: Tensor, index: Tensor) -> Tensor:
    out = grad.new_empty(index.shape, dtype=torch.float32)
    return _launch(weight_gradient_kernel, grad, index, table, out)
