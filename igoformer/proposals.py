"""The proposal network, which gives the first queries and boxes (Section III-B).

Shapes: B images, L positions of the pyramid, N queries, K classes. On the pyramid's table, a
linear layer is the paper's 1x1 convolution shared over the levels.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from aerodet.config import positive
from aerodet.modeling.layers import Classifier, offset_head, pick
from aerodet.modeling.structures import Predictions
from aerodet.ops.pyramid import Layout, Pyramid
from igoformer.boxes import apply_deltas

# A position's prior is an upright square of this many strides.
_PRIOR_STRIDES = 4
# Taken off a logit to rank its position after all the wanted ones.
_DEMOTION = 1e3


class Proposals(NamedTuple):
    """The top N as `queries` (B, N, C) and `predictions`, and the `logits` (B, L, K) of all."""

    queries: Tensor
    predictions: Predictions
    logits: Tensor


class ProposalNetwork(nn.Module):
    """Scores every position and makes queries of the N best.

    Args:
        peaks_only: only the maxima of their 3x3 neighbourhood compete. Not in the paper.
        fast_path: regress boxes only where they are used; the result is the same.
    """

    @configurable
    def __init__(
        self,
        *,
        channels: int,
        classes: int,
        queries: int,
        peaks_only: bool = False,
        fast_path: bool = True,
    ) -> None:
        super().__init__()
        self.queries, self.peaks_only, self.fast_path = queries, peaks_only, fast_path
        self.classifier = Classifier(channels, classes)
        self.deltas = offset_head(channels, 5)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "channels": cfg.MODEL.FPN.OUT_CHANNELS,
            "classes": cfg.MODEL.NUM_CLASSES,
            "queries": positive("MODEL.NUM_QUERIES", cfg.MODEL.NUM_QUERIES),
            "peaks_only": cfg.MODEL.IGOFORMER.DENSE_PROPOSALS > 0,
            "fast_path": cfg.MODEL.FAST_PATH,
        }

    def forward(self, pyramid: Pyramid, sizes: Tensor) -> Proposals:
        logits = self.classifier(pyramid.table).float()
        rank = logits.detach().amax(-1) - 2 * _DEMOTION * ~pyramid.inside(sizes)
        if self.peaks_only:
            levels = pyramid.split(rank[..., None])
            around = torch.cat([F.max_pool2d(level, 3, 1, 1).flatten(1) for level in levels], 1)
            rank = rank - _DEMOTION * (rank < around)
        best = rank.topk(min(self.queries, rank.shape[1])).indices
        queries = pick(pyramid.table, best)
        deltas = self.deltas(queries) if self.fast_path else pick(self.deltas(pyramid.table), best)
        boxes = apply_deltas(_priors(pyramid.layout, best), deltas)
        return Proposals(queries, Predictions(pick(logits, best), boxes), logits)

    def boxes_at(self, pyramid: Pyramid, images: Tensor, positions: Tensor) -> Tensor:
        """Return the boxes that the given positions of the given images predict."""
        deltas = self.deltas(pyramid.table[images, positions])
        return apply_deltas(_priors(pyramid.layout, positions), deltas)


def _priors(layout: Layout, positions: Tensor) -> Tensor:
    side = _PRIOR_STRIDES * layout.strides[layout.levels[positions]][..., None].float()
    return torch.cat([layout.centres[positions], side, side, torch.zeros_like(side)], -1)


def nearest_positions(layout: Layout, boxes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` positions nearest to each box, on the level whose prior suits its size.

    Also return their distances in strides, infinite where the level has too few positions.
    """
    size = (boxes[..., 2:3] * boxes[..., 3:4]).sqrt()
    level = (size / (_PRIOR_STRIDES * layout.strides)).log().abs().argmin(-1, keepdim=True)
    centre = boxes[..., :2] / layout.strides[level]
    limit = torch.cat([layout.widths[level], layout.heights[level]], -1)[..., None, :]
    reach = int(count**0.5)
    steps = torch.arange(-reach, reach + 1, device=boxes.device)
    home = centre.floor().long()[..., None, :].clamp(min=0).minimum(limit - 1)
    cells = home + torch.cartesian_prod(steps, steps)
    exists = ((cells >= 0) & (cells < limit)).all(-1)
    distance = (cells + 0.5 - centre[..., None, :]).norm(dim=-1).where(exists, torch.inf)
    positions = (
        layout.starts[level] + cells[..., 1] * layout.widths[level] + cells[..., 0]
    ) * exists
    distance, nearest = distance.topk(count, largest=False)
    return positions.gather(-1, nearest), distance
