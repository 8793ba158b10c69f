"""Query Proposal Generation (Section 3.1), and the baseline's region proposals that it replaces.

Shapes: B images, L positions, N queries, K classes, C channels.
"""

from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from aerodet.config import positive
from aerodet.modeling.dense import best_positions
from aerodet.modeling.layers import (
    Classifier,
    LayerNorm,
    Scorer,
    offset_head,
    pick,
    sine_embedding,
    xavier,
)
from aerodet.modeling.structures import Predictions
from aerodet.ops.pyramid import Layout
from qodetr.attention import Memory
from qodetr.boxes import to_logits

# An anchor at stride 8 is this fraction of the canvas wide, and twice that on the next level.
_ANCHOR_SIZE = 0.05


class Proposals(NamedTuple):
    """The decoder's first `content` (B, N, C) and `anchors` (B, N, 4) as logits, without gradient.

    For the losses: the top N's `predictions`, and the `logits` (B, L, K) and `tokens` of all.
    """

    content: Tensor
    anchors: Tensor
    predictions: Predictions
    logits: Tensor
    tokens: Tensor


class QueryProposals(nn.Module):
    """Scores an anchor at every token and starts the decoder from the N best.

    Args:
        generation: QPG. The best class's score ranks the anchors, and the queries' content is
            learned. Without it, as in two-stage Deformable DETR, one foreground score ranks them
            and the content is derived from the boxes.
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
        generation: bool = True,
        peaks_only: bool = False,
        fast_path: bool = True,
    ) -> None:
        super().__init__()
        self.queries, self.generation = queries, generation
        self.peaks_only, self.fast_path = peaks_only, fast_path
        self.project = nn.Sequential(nn.Linear(channels, channels), LayerNorm(channels))
        if generation:
            self.content = nn.Parameter(torch.randn(queries, channels))
        else:
            self.from_box = nn.Sequential(nn.Linear(2 * channels, channels), LayerNorm(channels))
        xavier(*self.children())
        self.classifier = Classifier(channels, classes) if generation else Scorer(channels, 1)
        self.offsets = offset_head(channels, 4)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        model = cfg.MODEL.QODETR
        return {
            "channels": model.CHANNELS,
            "classes": cfg.MODEL.NUM_CLASSES,
            "queries": positive("MODEL.NUM_QUERIES", cfg.MODEL.NUM_QUERIES),
            "generation": model.QUERY_PROPOSAL_GENERATION,
            "peaks_only": model.DENSE_PROPOSALS > 0,
            "fast_path": cfg.MODEL.FAST_PATH,
        }

    def forward(self, memory: Memory) -> Proposals:
        tokens = self.project(memory.tokens)
        logits = self.classifier(tokens).float()
        best = best_positions(memory.pyramid, logits, memory.inside, self.queries, self.peaks_only)
        if self.fast_path:
            offsets = self.offsets(pick(tokens, best))
        else:
            offsets = pick(self.offsets(tokens), best)
        refined = _anchors(memory.pyramid.layout, memory.canvas, best) + offsets
        boxes = refined.sigmoid()
        if self.generation:
            content = self.content[: best.shape[1]].expand(best.shape[0], -1, -1)
        else:
            content = self.from_box(sine_embedding(boxes.detach(), tokens.shape[-1] // 2)).float()
        predictions = Predictions(pick(logits, best), boxes)
        return Proposals(content, refined.detach(), predictions, logits, tokens)

    def boxes_at(self, layout: Layout, canvas: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return the boxes that the tokens at (G, k) positions predict, on (G, 1, 2) canvases."""
        return (_anchors(layout, canvas, positions) + self.offsets(tokens)).sigmoid()


def _anchors(layout: Layout, canvas: Tensor, positions: Tensor) -> Tensor:
    side = _ANCHOR_SIZE * (layout.strides[layout.levels[positions]][..., None] / 8)
    return to_logits(torch.cat([layout.centres[positions] / canvas, side, side], -1))
