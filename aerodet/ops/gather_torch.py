"""The gather and its gradients in PyTorch. `gather_triton` has the same three functions.

Shapes: the table is (R, C); `index` and `weight` are (P, K); the result is (P, C).
"""

import warnings

import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor

# With rows this narrow, sorting the indices takes several times as long as SciPy's scatter.
_NARROW = 32


def forward(table: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    table, weight = table.contiguous(), weight.to(table.dtype)
    return F.embedding_bag(index, table, mode="sum", per_sample_weights=weight)


def add_table_gradient(total: Tensor, grad: Tensor, index: Tensor, weight: Tensor) -> None:
    """Add the transposed gather of `grad` to the fp32 `total`.

    Unlike `embedding_bag`'s own backward pass this sums in fp32, which matters because thousands of
    samples fall on each row under a tiny object.
    """
    if grad.is_cpu and grad.shape[1] <= _NARROW:
        parts = weight.detach().float().flatten(), index.flatten(), _starts(index)
        matrix = csr_array(tuple(part.numpy() for part in parts), (len(index), len(total)))
        total += torch.from_numpy(matrix.T @ grad.float().numpy())
        return
    targets, order = index.flatten().sort(stable=True)
    rows, counts = targets.unique_consecutive(return_counts=True)
    weight = weight.flatten().index_select(0, order).to(grad.dtype)
    sources = order.div(index.shape[1], rounding_mode="trunc")
    starts = counts.cumsum(0) - counts
    sums = F.embedding_bag(
        sources, grad.contiguous(), starts, mode="sum", per_sample_weights=weight
    )
    total.index_add_(0, rows, sums.float())


def weight_gradient(grad: Tensor, table: Tensor, index: Tensor) -> Tensor:
    if len(table) < index.shape[1]:  # a sparse matrix may not have more entries than cells
        table = F.pad(table, (0, 0, 0, index.shape[1]))
    with warnings.catch_warnings(action="ignore"):  # that sparse matrices are in beta
        zeros = torch.zeros(index.numel(), device=index.device)
        shape = len(index), len(table)
        pattern = torch.sparse_csr_tensor(_starts(index), index.flatten(), zeros, shape)
        products = torch.sparse.sampled_addmm(pattern, grad.float(), table.float().T, beta=0)
    return products.values().view(index.shape)


def _starts(index: Tensor) -> Tensor:
    """Return the row pointers of the sparse (P, R) matrix that a gather multiplies its table by."""
    return torch.arange(0, index.numel() + 1, index.shape[1]).to(index)
