"""Sum a few weighted rows of a table: the one operation under pooling and deformable sampling.

Shapes: the table is (R, C); `index` and `weight` are (P, K); the result is (P, C).
"""

import os
import shutil
import warnings
from functools import cache, reduce
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor

# With rows this narrow, sorting the taps takes several times as long as SciPy's scattering them.
_NARROW = 32


class TorchKernels:
    """The gather and its gradients in PyTorch. `gather_triton` has the same three functions."""

    @staticmethod
    def forward(table: Tensor, index: Tensor, weight: Tensor) -> Tensor:
        return F.embedding_bag(index, table, mode="sum", per_sample_weights=weight.to(table.dtype))

    @staticmethod
    def table_gradient(grad: Tensor, index: Tensor, weight: Tensor, rows: int) -> Tensor:
        # The transposed gather. Unlike `embedding_bag`'s own backward pass it sums in fp32, which
        # matters because thousands of samples fall on each row under a tiny object.
        if grad.is_cpu and grad.shape[1] <= _NARROW:
            parts = weight.detach().float().flatten(), index.flatten(), _starts(index)
            matrix = csr_array(tuple(part.numpy() for part in parts), (len(index), rows))
            return torch.from_numpy(matrix.T @ grad.float().numpy()).to(grad.dtype)
        targets, order = index.flatten().sort(stable=True)
        starts = torch.searchsorted(targets, torch.arange(rows).to(targets))
        weight = weight.flatten().index_select(0, order).to(grad.dtype)
        sources = order.div(index.shape[1], rounding_mode="trunc")
        return F.embedding_bag(sources, grad, starts, mode="sum", per_sample_weights=weight)

    @staticmethod
    def weight_gradient(grad: Tensor, table: Tensor, index: Tensor) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # that sparse matrices are in beta
            zeros = torch.zeros(index.numel(), device=index.device)
            shape = len(index), len(table)
            pattern = torch.sparse_csr_tensor(_starts(index), index.flatten(), zeros, shape)
            products = torch.sparse.sampled_addmm(pattern, grad.float(), table.float().T, beta=0)
        return products.values().view(index.shape)


def _starts(index: Tensor) -> Tensor:
    """Return the row pointers of the sparse (P, R) matrix that a gather multiplies its table by."""
    return torch.arange(0, index.numel() + 1, index.shape[1]).to(index)


class Gather(torch.autograd.Function):
    """`Gather.apply(table, index, weight, kernels)` runs the given kernels under autograd."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, index: Tensor, weight: Tensor, kernels: Any) -> Tensor:
        ctx.save_for_backward(table, index, weight)
        ctx.kernels = kernels
        return kernels.forward(table, index, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, index, weight = ctx.saved_tensors
        grad, for_table, for_weight = grad.contiguous(), None, None
        if ctx.needs_input_grad[0]:
            for_table = ctx.kernels.table_gradient(grad, index, weight, len(table))
        if ctx.needs_input_grad[2]:
            for_weight = ctx.kernels.weight_gradient(grad, table, index)
        return for_table, None, for_weight, None


@cache
def _kernels(device: torch.device) -> Any:
    suitable = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    # Triton builds its launcher with the host's C compiler, which slim containers lack.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if suitable and compiler and find_spec("triton"):
        return import_module("aerodet.ops.gather_triton")
    return TorchKernels


def gather(table: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """Return out[p] = sum over k of weight[p, k] * table[index[p, k]], in the table's dtype.

    Every index must be a row of the table. Gradients flow to the table and to the weights.
    """
    if torch.compiler.is_exporting():
        # Standard ONNX has no such operator. Tap by tap, memory stays that of the result.
        taps = zip(index.unbind(1), weight.unbind(1), strict=True)
        return reduce(torch.add, (table.index_select(0, rows) * w[:, None] for rows, w in taps))
    inputs = (tensor.contiguous() for tensor in (table, index, weight))
    return Gather.apply(*inputs, _kernels(table.device))
