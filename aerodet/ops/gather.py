"""Sum a few weighted rows of a table: the operation behind RoIAlign and deformable sampling.

Shapes: the table is (R, C); `index` and `weight` are (P, K); the result is (P, C).
"""

from functools import reduce
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from aerodet.ops import gather_torch
from aerodet.ops.accelerator import runs_triton


def _kernels(like: Tensor) -> Any:
    return import_module("aerodet.ops.gather_triton") if runs_triton(like.device) else gather_torch


def gather(table: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """Return out[p] = sum over k of weight[p, k] * table[index[p, k]], in the table's dtype.

    Every index must be a row of the table. Gradients flow to the table and to the weights.
    """
    # While it compiles, Dynamo also claims to be exporting.
    if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
        # Standard ONNX has no such operator. Adding one term at a time keeps memory low.
        terms = zip(index.unbind(1), weight.unbind(1), strict=True)
        return reduce(torch.add, (table.index_select(0, rows) * w[:, None] for rows, w in terms))
    return _gather(table, index, weight)


# As custom operators, the kernels can be called inside a compiled region.
@torch.library.custom_op("aerodet::gather", mutates_args=())
def _gather(table: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    return _kernels(table).forward(table, index, weight)


@torch.library.custom_op("aerodet::gather_backward", mutates_args=())
def _gradients(grad: Tensor, table: Tensor, index: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    kernels, total = _kernels(table), table.new_zeros(table.shape, dtype=torch.float32)
    kernels.add_table_gradient(total, grad, index, weight)
    return total.to(table.dtype), kernels.weight_gradient(grad, table, index)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
    table_grad, weight_grad = _gradients(grad, *ctx.saved_tensors)
    return table_grad, None, weight_grad


_gather.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
_gather.register_fake(lambda table, index, _: table.new_empty(index.shape[0], table.shape[1]))
_gradients.register_fake(
    lambda _, table, index, __: (
        table.new_empty(table.shape),
        table.new_empty(index.shape, dtype=torch.float32),
    )
)


class SharedTable:
    """A table that several gathers read, under weights that need no gradient.

    They all add their gradients into one buffer. Autograd would give each a buffer of its own, as
    large as the table, and then add those up.
    """

    def __init__(self, table: Tensor) -> None:
        self._table, self._total = table, list[Tensor]()
        if torch.is_grad_enabled() and table.requires_grad:
            self._handle = _CollectGradient.apply(table, self._total)
        else:
            self._handle = None

    def gather(self, index: Tensor, weight: Tensor) -> Tensor:
        if self._handle is None:
            return gather(self._table, index, weight)
        return _Read.apply(self._handle, self._table.detach(), index, weight, self._total)


class _CollectGradient(torch.autograd.Function):
    """Returns an empty handle, whose backward runs after every `_Read` has added its gradient."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, total: list[Tensor]) -> Tensor:
        ctx.total, ctx.dtype = total, table.dtype
        return table.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.total.pop().to(ctx.dtype), None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _: Tensor, table: Tensor, index: Tensor, weight: Tensor, total: list[Tensor]
    ) -> Tensor:
        ctx.save_for_backward(index, weight)
        ctx.total, ctx.shape = total, table.shape
        return gather(table, index, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.total:
            ctx.total.append(grad.new_zeros(ctx.shape, dtype=torch.float32))
        _kernels(grad).add_table_gradient(ctx.total[0], grad, *ctx.saved_tensors)
        return grad.new_empty(0), None, None, None, None
