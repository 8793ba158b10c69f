"""The Hungarian algorithm as a Triton kernel, so that a training step need not wait for the host.

A program solves one image at one stage. It adds one object at a time along the shortest augmenting
path (Jonker and Volgenant 1987), in fp64, and keeps each query's state in registers.
"""

# Triton reads a parameter's annotation as its type in the kernel, so most must have none.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def at(values, query, index):
    """Return one query's value, or 0 if `index` is -1."""
    return tl.sum(tl.where(query == index, values, 0))


@triton.jit(do_not_specialize=["objects", "queries"])
def kernel(costs, bounds, out, objects, queries, BLOCK: tl.constexpr):
    stage, image, query = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    valid, rows = query < queries, costs + stage * objects * queries + query
    owner, price = tl.full((BLOCK,), -1, tl.int32), tl.zeros((BLOCK,), tl.float64)
    for new in range(tl.load(bounds + image), tl.load(bounds + image + 1)):
        # Dijkstra's search, from the new object through matched pairs to a free query.
        distance = tl.full((BLOCK,), float("inf"), tl.float64)
        previous, unvisited = tl.full((BLOCK,), -1, tl.int32), valid
        row, last = new + tl.zeros((), tl.int32), tl.full((), -1, tl.int32)
        reached = tl.zeros((), tl.float64)
        while row >= 0:
            reduced = tl.load(rows + row.to(tl.int64) * queries, valid, 0).to(tl.float64) - price
            through = reached + reduced - at(reduced, query, last)
            shorter = unvisited & (through < distance)
            distance, previous = (
                tl.where(shorter, through, distance),
                tl.where(shorter, last, previous),
            )
            reached, last = tl.min(
                tl.where(unvisited, distance, float("inf")), 0, return_indices=True
            )
            unvisited = unvisited & (query != last)
            row = at(owner, query, last)
        price -= tl.where(valid & ~unvisited, reached - distance, 0)
        while last >= 0:
            source = at(previous, query, last)
            moved = tl.where(source >= 0, at(owner, query, source), new)
            owner = tl.where(query == last, moved, owner)
            last = source
    tl.store(out + stage * objects + owner, query.to(tl.int64), owner >= 0)


def solve(costs: Tensor, bounds: Tensor) -> Tensor:
    """Return each object's query, (S, G), from finite (S, G, N) costs.

    Image b has the objects from `bounds[b]` to `bounds[b + 1]`, and at most N of them.
    """
    stages, objects, queries = costs.shape
    out, block = (
        costs.new_empty(stages, objects, dtype=torch.int64),
        triton.next_power_of_2(queries),
    )
    with torch.cuda.device_of(costs):
        kernel[stages, len(bounds) - 1](
            costs.contiguous(),
            bounds,
            out,
            objects,
            queries,
            block,
            num_warps=min(8, max(1, block // 256)),
        )
    return out
