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
    """Return this program's output rows and channels, and their masks."""
    p = tl.program_id(0).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)
    c = tl.arange(0, BLOCK_C)[None, :]
    return p, c, p < count, (p < count)[:, None] & (c < C)


@triton.jit
def forward_kernel(
    table, index, weight, out, count,
    K: tl.constexpr, C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    p, c, valid, mask = block(count, C, BLOCK_P, BLOCK_C)
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for k in range(K):
        row = tl.load(index + p * K + k, valid, 0).to(tl.int64)[:, None]
        factor = tl.load(weight + p * K + k, valid, 0).to(tl.float32)[:, None]
        total += factor * tl.load(table + row * C + c, mask, 0).to(tl.float32)
    tl.store(out + p[:, None] * C + c, total.to(out.dtype.element_ty), mask)


@triton.jit
def table_gradient_kernel(
    grad, index, weight, out, count,
    K: tl.constexpr, C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    BLOCK_K: tl.constexpr = triton.next_power_of_2(K)
    p, c, valid, mask = block(count, C, BLOCK_P, BLOCK_C)
    incoming = tl.load(grad + p[:, None] * C + c, mask, 0).to(tl.float32)
    # A small box's samples mostly read the same rows, so each distinct row gets one atomic add.
    terms = tl.arange(0, BLOCK_K)[None, :]
    rows = tl.load(index + p[:, None] * K + terms, valid[:, None] & (terms < K), -1)
    factors = tl.load(weight + p[:, None] * K + terms, valid[:, None] & (terms < K), 0).to(
        tl.float32
    )
    for k in range(K):
        row = tl.load(index + p * K + k, valid, 0)[:, None]
        factor = tl.sum(tl.where(rows == row, factors, 0), 1, keep_dims=True)
        first = tl.min(tl.where(rows == row, terms, K), 1, keep_dims=True) == k
        adds = mask & first & (factor != 0)
        tl.atomic_add(out + row.to(tl.int64) * C + c, factor * incoming, adds, sem="relaxed")


@triton.jit
def weight_gradient_kernel(
    grad, index, table, out, count,
    K: tl.constexpr, C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    p, c, valid, mask = block(count, C, BLOCK_P, BLOCK_C)
    incoming = tl.load(grad + p[:, None] * C + c, mask, 0).to(tl.float32)
    for k in range(K):
        row = tl.load(index + p * K + k, valid, 0).to(tl.int64)[:, None]
        values = tl.load(table + row * C + c, mask, 0).to(tl.float32)
        tl.store(out + p * K + k, tl.sum(incoming * values, 1), valid)


def constants(terms: int, channels: int) -> dict[str, int]:
    """Return the compile-time arguments of the three kernels."""
    block_c = triton.next_power_of_2(channels)
    block_p = max(1, _VALUES_PER_PROGRAM // block_c)
    return {"K": terms, "C": channels, "BLOCK_P": block_p, "BLOCK_C": block_c}


def _launch(kernel: Any, rows: Tensor, index: Tensor, other: Tensor, out: Tensor) -> Tensor:
    count, terms = index.shape
    sizes, inputs = constants(terms, rows.shape[1]), (t.contiguous() for t in (rows, index, other))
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
