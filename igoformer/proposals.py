"""The proposal network, which gives the first queries and boxes (Section III-B).

Shapes: B images, L positions of the pyramid, N queries, K classes. On the pyramid's table, a
linear layer is the paper's 1x1 convolution shared over the levels.
"""

from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from aerodet.config import positive
from aerodet.modeling.dense import STRIDES_PER_OBJECT, best_positions
from aerodet.modeling.layers import Classifier, offset_head, pick
from aerodet.modeling.structures import Predictions
from aerodet.ops.pyramid import Layout, Pyramid
from aerodet.scenes.tiles import query_count
from igoformer.boxes import apply_deltas


class Proposals(NamedTuple):
    """The top N as `queries` (B, N, C) and `predictions`, and the `logits` (B, L, K) of all."""

    queries: Tensor
    predictions: Predictions
    logits: Tensor


class ProposalNetwork(nn.Module):
    """Scores every position and makes queries of the N best.

    Args:
        query_tile: in inference, a larger input gets more queries in proportion to its area, up to
            `max_queries`. Not in the paper.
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
        query_tile: int = 0,
        max_queries: int = 0,
        peaks_only: bool = False,
        fast_path: bool = True,
    ) -> None:
        super().__init__()
        self.queries, self.peaks_only, self.fast_path = queries, peaks_only, fast_path
        self.query_tile, self.max_queries = query_tile, max(queries, max_queries)
        self.classifier = Classifier(channels, classes)
        self.deltas = offset_head(channels, 5)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "channels": cfg.MODEL.FPN.OUT_CHANNELS,
            "classes": cfg.MODEL.NUM_CLASSES,
            "queries": positive("MODEL.NUM_QUERIES", cfg.MODEL.NUM_QUERIES),
            "query_tile": cfg.TEST.QUERY_TILE,
            "max_queries": cfg.TEST.DETECTIONS_PER_IMAGE,
            "peaks_only": cfg.MODEL.IGOFORMER.DENSE_PROPOSALS > 0,
            "fast_path": cfg.MODEL.FAST_PATH,
        }

    def forward(self, pyramid: Pyramid, sizes: Tensor) -> Proposals:
        logits = self.classifier(pyramid.table).float()
        (rows, columns), stride = pyramid.shapes[0], pyramid.strides[0]
        tile = 0 if self.training else self.query_tile
        count = query_count(self.queries, tile, rows * columns * stride**2, torch.sym_max)
        count = torch.sym_min(count, self.max_queries)
        best = best_positions(pyramid, logits, pyramid.inside(sizes), count, self.peaks_only)
        queries = pick(pyramid.table, best)
        deltas = self.deltas(queries) if self.fast_path else pick(self.deltas(pyramid.table), best)
        boxes = apply_deltas(_priors(pyramid.layout, best), deltas)
        return Proposals(queries, Predictions(pick(logits, best), boxes), logits)

    def boxes_at(self, layout: Layout, features: Tensor, positions: Tensor) -> Tensor:
        """Return the boxes that positions predict from their features."""
        return apply_deltas(_priors(layout, positions), self.deltas(features))


def _priors(layout: Layout, positions: Tensor) -> Tensor:
    """A position's prior is a horizontal square of four strides."""
    side = STRIDES_PER_OBJECT * layout.strides[layout.levels[positions]][..., None].float()
    return torch.cat([layout.centres[positions], side, side, torch.zeros_like(side)], -1)
