"""Dense supervision of proposals, aerodet's option for short schedules.

One-to-one matching gives a proposal head one positive per object, which teaches it slowly. Here
each object supervises its k nearest positions, and only local maxima become queries.
Shapes: B images, L positions of the pyramid, K classes, G objects.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from aerodet.modeling.losses import SetLoss
from aerodet.modeling.structures import Targets
from aerodet.ops.pyramid import Layout, Pyramid

# An object belongs to the level on which it is about this many strides wide.
STRIDES_PER_OBJECT = 4
_STEPS_PER_LOGIT, _OVERFLOW = 1024, 100.0
# Subtracted from a position's rank, to put it after all positions without this penalty.
_PENALTY = 1e6


def best_positions(
    pyramid: Pyramid, logits: Tensor, usable: Tensor, count: int, peaks_only: bool
) -> Tensor:
    """Return the (B, count) positions with the best (B, L, K) logits, `usable` ones first."""
    # In uniform image regions many logits differ only by rounding. Quantising them, and breaking
    # ties by position, makes every device and runtime choose the same positions. Logits that
    # overflowed go first, so that they show in the result.
    best = logits.detach().amax(-1).nan_to_num(_OVERFLOW, _OVERFLOW, _OVERFLOW)
    rank = (best * _STEPS_PER_LOGIT).round() - 2 * _PENALTY * ~usable
    if peaks_only:
        levels = pyramid.split(rank[..., None])
        local_max = torch.cat([F.max_pool2d(level, 3, 1, 1).flatten(1) for level in levels], 1)
        rank = rank - _PENALTY * (rank < local_max)
    length = rank.shape[1]
    if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
        return _stable_topk(rank, torch.sym_min(count, length))
    order = rank.long() * length - torch.arange(length, device=rank.device)
    return order.topk(torch.sym_min(count, length)).indices


def _stable_topk(rank: Tensor, count: int) -> Tensor:
    """The same choice for an export: OpenVINO has neither 64-bit integers nor a stable TopK."""
    length, values = rank.shape[1], rank.topk(count).values
    positions = torch.arange(length, device=rank.device)
    chosen = ((rank - values[:, -1:]).sign() * length - positions).topk(count).indices
    better = (values[:, None] > rank.gather(1, chosen)[..., None]).sum(-1)
    order = better * count + torch.arange(count, device=rank.device)
    return chosen.gather(1, order.topk(count, largest=False).indices)


def nearest_positions(layout: Layout, boxes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` positions nearest to each box, on the level that suits its size.

    A box starts with cx, cy, w, h in pixels. Also return the distances in strides, which are
    infinite where the level has too few positions.
    """
    size = (boxes[..., 2:3] * boxes[..., 3:4]).sqrt()
    level = (size / (STRIDES_PER_OBJECT * layout.strides)).log().abs().argmin(-1, keepdim=True)
    centre, width = boxes[..., :2] / layout.strides[level], layout.widths[level]
    limit = torch.cat([width, layout.heights[level]], -1)[..., None, :]
    radius = int(count**0.5)
    steps = torch.arange(-radius, radius + 1, device=boxes.device)
    centre_cell = centre.floor().long()[..., None, :].clamp(min=0).minimum(limit - 1)
    cells = centre_cell + torch.cartesian_prod(steps, steps)
    exists = ((cells >= 0) & (cells < limit)).all(-1)
    distance = (cells + 0.5 - centre[..., None, :]).norm(dim=-1).where(exists, torch.inf)
    positions = (layout.starts[level] + cells[..., 1] * width + cells[..., 0]) * exists
    distance, nearest = distance.topk(count, largest=False)
    return positions.gather(-1, nearest), distance


def dense_losses(
    terms: SetLoss,
    logits: Tensor,
    boxes: Tensor,
    positions: Tensor,
    distances: Tensor,
    targets: Targets,
) -> dict[str, Tensor]:
    """Supervise all (B, L, K) logits, and the `boxes` at each object's (G, k) `positions`."""
    # A position that is near two objects is assigned to the nearer one.
    slots = targets.images[:, None] * logits.shape[1] + positions
    nearest = distances.new_full((logits.shape[0] * logits.shape[1],), torch.inf)
    nearest.scatter_reduce_(0, slots.flatten(), distances.flatten(), "amin")
    assigned = distances.isfinite() & (distances == nearest[slots])
    count = positions.shape[1] * targets.normaliser

    losses, overlap = terms.box_losses(
        boxes, targets.boxes[:, None], assigned / count, "loss_proposal"
    )
    quality = overlap * assigned if terms.iou_aware else assigned.float()
    cells = slots * logits.shape[2] + targets.classes[:, None]
    class_targets = torch.zeros_like(logits).flatten()
    class_targets.scatter_reduce_(0, cells.flatten(), quality.flatten(), "amax")
    class_loss = terms.class_loss(logits, class_targets.view_as(logits)) / count
    return {"loss_proposal_cls": class_loss} | losses
