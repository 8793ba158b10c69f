"""Hungarian matching for all stages and images, by a Triton kernel or else by SciPy."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from aerodet.modeling.structures import Matches
from aerodet.ops.accelerator import runs_triton

logger = logging.getLogger(__name__)

_MAX_COST = 1e8
_warned: set[int] = set()


def _warn_crowded(objects: int, queries: int) -> None:
    if queries not in _warned:
        _warned.add(queries)
        logger.warning(
            "A tile has %d objects but the model has %d queries, so only that many are matched at "
            "a time. If many tiles are so crowded, lower TILES.SIZE, or raise MODEL.NUM_QUERIES "
            "and TEST.DETECTIONS_PER_IMAGE.",
            *(objects, queries),
        )


def match(costs: Tensor, counts: Sequence[int]) -> Matches:
    """Pair objects with queries at the least total cost.

    Args:
        costs: (S, G, N), for each object against the queries of its own image.
        counts: how many of the G objects each image has.
    """
    bounds = np.cumsum([0, *counts], dtype=np.int32)
    if 0 < max(counts) <= costs.shape[2] and runs_triton(costs.device):
        from aerodet.ops import assignment_triton

        finite = costs.nan_to_num(_MAX_COST, _MAX_COST, _MAX_COST)
        on_device = torch.from_numpy(bounds).to(costs.device, non_blocking=True)
        queries = assignment_triton.solve(finite, on_device)
        return Matches(queries, torch.arange(bounds[-1], device=costs.device).expand_as(queries))

    table = costs.cpu().numpy()
    if not np.isfinite(table).all():
        logger.warning("Some matching costs are not finite; those pairs are chosen last.")
        table = np.nan_to_num(table, nan=_MAX_COST, posinf=_MAX_COST, neginf=_MAX_COST)
    if max(counts) > table.shape[2]:
        _warn_crowded(max(counts), table.shape[2])
    pairs = []
    for stage in table:
        solved = [linear_sum_assignment(image) for image in np.split(stage, bounds[1:-1])]
        objects = [rows + first for (rows, _), first in zip(solved, bounds, strict=False)]
        pairs.append([np.concatenate([columns for _, columns in solved]), np.concatenate(objects)])
    return Matches(*torch.from_numpy(np.array(pairs, np.int64)).unbind(1)).to(costs.device)


def identity_shift(matches: Matches) -> float | None:
    """Return the fraction of objects whose query differs from that of the previous stage."""
    if len(matches.objects) < 2 or not matches.objects.numel():
        return None
    query_of = matches.objects.new_full((len(matches.objects), int(matches.objects.max()) + 1), -1)
    query_of.scatter_(1, matches.objects, matches.queries)
    before = query_of[:-1].gather(1, matches.objects[1:])
    return (before != matches.queries[1:]).float().mean().item()
