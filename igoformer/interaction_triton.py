"""MDI and then IGA as one Triton kernel, and its gradient as another. They mirror `interaction`.

A program takes one query's M groups in turn, each a (T, D) matrix padded to ROWS rows, and keeps
everything between the RoI features and the result in registers. The backward kernel computes the
forward values again, so nothing but the inputs is stored.

`shared` holds what all queries share, as rows of D numbers: Wa and Wb transposed (D rows each), the
embedding's weight transposed (T), MDI's gain and bias, the embedding's bias, IGA's gain and bias,
and last the sine positions (T).
"""

# Triton reads a parameter's annotation as its type in the kernel, so most must have none.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_EPSILON = tl.constexpr(1e-5)


@triton.jit
def matmul(a, b, like):
    """Return a @ b, multiplied in the type of `like` and summed in fp32."""
    return tl.dot(a.to(like.dtype), b.to(like.dtype))


@triton.jit
def normalised(x, D: tl.constexpr):
    """Return each row with mean 0 and variance 1, and the factor that scaled it."""
    centred = x - tl.sum(x, 1)[:, None] / D
    factor = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / D + _EPSILON)
    return centred * factor, factor


@triton.jit
def normalised_backward(grad, unit, factor, D: tl.constexpr):
    """Backpropagate a gradient through `normalised`, given what that returned."""
    return factor * (grad - (tl.sum(grad, 1)[:, None] + unit * tl.sum(grad * unit, 1)[:, None]) / D)


@triton.jit
def offsets(T: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr):
    """Return the rows, the columns, a D x D matrix's offsets and where `shared` has its vectors."""
    t, d = tl.arange(0, ROWS)[:, None], tl.arange(0, D)[None, :]
    return t, d, tl.arange(0, D)[:, None] * D + d, (2 * D + T) * D + d


@triton.jit
def interact(rois, filters, shared, T: tl.constexpr, M: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr):  # fmt: skip  # noqa: E501
    """Return all that the forward pass of one group reads and computes, the result last."""
    t, d, square, vector = offsets(T, D, ROWS)
    x = tl.load(rois + t * M * D + d, t < T, 0)
    w1, w2 = tl.load(filters + square), tl.load(filters + M * D * D + square)
    wa, wb = tl.load(shared + square).to(x.dtype), tl.load(shared + D * D + square).to(x.dtype)
    we = tl.load(shared + (2 * D + t) * D + d, t < T, 0).to(x.dtype)

    unit1, factor1 = normalised(matmul(x, w1, x), D)  # MDI
    r = tl.maximum(unit1 * tl.load(shared + vector) + tl.load(shared + vector + D), 0)
    p = (r + tl.load(shared + vector + (5 + t) * D, t < T, 0)).to(x.dtype)
    a, b = (matmul(p, wa, x) * D**-0.5).to(x.dtype), matmul(p, wb, x).to(x.dtype)
    scores = tl.where(tl.arange(0, ROWS)[None, :] < T, matmul(a, tl.trans(b), x), -float("inf"))
    mix = tl.exp(scores - tl.max(scores, 1)[:, None])
    mix = (mix / tl.sum(mix, 1)[:, None]).to(x.dtype)  # Eq. 6
    e = (matmul(mix, we, x) + tl.load(shared + vector + 2 * D)).to(x.dtype)  # Eq. 7
    unit2, factor2 = normalised(r + matmul(e, w2, x), D)  # Eq. 8 and 9
    y = tl.maximum(unit2 * tl.load(shared + vector + 3 * D) + tl.load(shared + vector + 4 * D), 0)
    return x, w1, w2, wa, wb, we, unit1, factor1, r, p, a, b, mix, e, unit2, factor2, y


@triton.jit
def forward_kernel(
    rois, filters, shared, out,
    T: tl.constexpr, M: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    query = tl.program_id(0).to(tl.int64)
    t, d, _, _ = offsets(T, D, ROWS)
    for m in range(M):
        roi_start, filter_start = (query * T * M + m) * D, (query * 2 * M + m) * D * D
        y = interact(rois + roi_start, filters + filter_start, shared, T, M, D, ROWS)[16]
        tl.store(out + ((query * M + m) * T + t) * D + d, y.to(out.dtype.element_ty), t < T)


@triton.jit
def backward_kernel(
    rois, filters, shared, grad, d_rois, d_filters, d_shared,
    T: tl.constexpr, M: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """`d_shared` gets each query's own part of that gradient, without the positions' rows."""
    query = tl.program_id(0).to(tl.int64)
    t, d, square, vector = offsets(T, D, ROWS)
    dwa, dwb = tl.zeros((D, D), tl.float32), tl.zeros((D, D), tl.float32)
    dwe = tl.zeros((ROWS, D), tl.float32)
    dgain1, dbias1 = tl.zeros((1, D), tl.float32), tl.zeros((1, D), tl.float32)
    dgain2, dbias2 = tl.zeros((1, D), tl.float32), tl.zeros((1, D), tl.float32)
    dbias = tl.zeros((1, D), tl.float32)
    for m in range(M):
        roi_start, filter_start = (query * T * M + m) * D, (query * 2 * M + m) * D * D
        x, w1, w2, wa, wb, we, unit1, factor1, r, p, a, b, mix, e, unit2, factor2, y = interact(
            rois + roi_start, filters + filter_start, shared, T, M, D, ROWS
        )
        # The padding's rows get no gradient here, and so pass none on.
        dy = tl.load(grad + ((query * M + m) * T + t) * D + d, t < T, 0).to(tl.float32)
        dy = tl.where(y > 0, dy, 0)
        dgain2 += tl.sum(dy * unit2, 0)[None, :]
        dbias2 += tl.sum(dy, 0)[None, :]
        dz = normalised_backward(dy * tl.load(shared + vector + 3 * D), unit2, factor2, D)
        dw2 = matmul(tl.trans(e), dz, x)
        tl.store(d_filters + filter_start + M * D * D + square, dw2.to(x.dtype))

        de = matmul(dz, tl.trans(w2), x)
        dbias += tl.sum(de, 0)[None, :]
        dwe += matmul(tl.trans(mix), de, x)
        dmix = matmul(de, tl.trans(we), x)
        dscores = (mix * (dmix - tl.sum(dmix * mix, 1)[:, None])).to(x.dtype)
        da, db = matmul(dscores, b, x) * D**-0.5, matmul(tl.trans(dscores), a, x)
        dwa += matmul(tl.trans(p), da, x)
        dwb += matmul(tl.trans(p), db, x)

        dr = tl.where(r > 0, dz + matmul(da, tl.trans(wa), x) + matmul(db, tl.trans(wb), x), 0)
        dgain1 += tl.sum(dr * unit1, 0)[None, :]
        dbias1 += tl.sum(dr, 0)[None, :]
        dh = normalised_backward(dr * tl.load(shared + vector), unit1, factor1, D)
        tl.store(d_filters + filter_start + square, matmul(tl.trans(x), dh, x).to(x.dtype))
        tl.store(d_rois + roi_start + t * M * D + d, matmul(dh, tl.trans(w1), x).to(x.dtype), t < T)

    query_part = d_shared + query * (2 * D + T + 5) * D
    tl.store(query_part + square, dwa)
    tl.store(query_part + D * D + square, dwb)
    tl.store(query_part + (2 * D + t) * D + d, dwe, t < T)
    tl.store(query_part + vector, dgain1)
    tl.store(query_part + vector + D, dbias1)
    tl.store(query_part + vector + 2 * D, dbias)
    tl.store(query_part + vector + 3 * D, dgain2)
    tl.store(query_part + vector + 4 * D, dbias2)


def constants(positions: int, groups: int, width: int) -> dict[str, int]:
    """Return the compile-time arguments of both kernels."""
    rows = max(16, triton.next_power_of_2(positions))
    return {"T": positions, "M": groups, "D": width, "ROWS": rows}


# One stage, because pipelining the loop over groups would take more shared memory than it saves.
OPTIONS = {"num_warps": 4, "num_stages": 1}


def launch(kernel: Any, rois: Tensor, *others: Tensor) -> None:
    with torch.cuda.device_of(rois):
        tensors = (tensor.contiguous() for tensor in (rois, *others))
        kernel[(len(rois),)](*tensors, **constants(*rois.shape[1:]), **OPTIONS)
