"""The Intrinsic Geometry-aware Decoder (Eq. 1, 2 and 5).

Shapes: S stages, B images, N queries, C channels, T RoI positions.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from aerodet.compiling import region
from aerodet.config import positive
from aerodet.modeling.layers import (
    ExactClassifier,
    ExactLinear,
    FeedForward,
    LayerNorm,
    SelfAttention,
    mlp,
    sine_embedding,
    xavier,
    zeroed,
)
from aerodet.modeling.structures import Predictions
from aerodet.ops.pyramid import Pyramid
from aerodet.ops.roi_align import roi_align_gather, roi_align_plain
from igoformer.boxes import apply_deltas
from igoformer.interaction import CrossAttention


def _tower(channels: int, blocks: int) -> nn.Sequential:
    def block() -> list[nn.Module]:
        return [nn.Linear(channels, channels, bias=False), LayerNorm(channels), nn.ReLU(True)]

    return nn.Sequential(*(layer for _ in range(blocks) for layer in block()))


class BoxPosition(nn.Module):
    """An embedding of a box's centre and log size, for self-attention. Not in the paper."""

    _WIDTH = 32

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = mlp(4 * self._WIDTH, channels, channels)

    def forward(self, boxes: Tensor) -> Tensor:
        # Periods run from 16 px, which tells tiny neighbours apart, to several tiles.
        values = torch.cat([boxes[..., :2] / 16, boxes[..., 2:4].log() / 2], -1)
        return self.layers(sine_embedding(values, self._WIDTH, temperature=400))


class Stage(nn.Module):
    """One decoding stage: self-attention, the interactions, the FFN and the two heads."""

    @configurable
    def __init__(
        self,
        *,
        channels: int,
        classes: int,
        groups: int,
        heads: int,
        ffn_dim: int,
        roi_size: int,
        interactions: Sequence[str],
        box_position: bool = False,
        fast_path: bool = True,
    ) -> None:
        super().__init__()
        self.box_position = BoxPosition(channels) if box_position else None
        self.self_attention = SelfAttention(channels, heads)
        self.cross_attention = CrossAttention(channels, groups, roi_size, interactions, fast_path)
        self.feed_forward = FeedForward(channels, ffn_dim)
        self.class_tower, self.box_tower = _tower(channels, 1), _tower(channels, 3)
        xavier(self)
        self.classifier = ExactClassifier(channels, classes)
        self.deltas = zeroed(ExactLinear(channels, 5))

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        model = cfg.MODEL.IGOFORMER
        return {
            "channels": cfg.MODEL.FPN.OUT_CHANNELS,
            "classes": cfg.MODEL.NUM_CLASSES,
            "groups": model.NUM_GROUPS,
            "heads": model.NUM_HEADS,
            "ffn_dim": positive("MODEL.IGOFORMER.FFN_DIM", model.FFN_DIM),
            "roi_size": positive("MODEL.IGOFORMER.ROI_SIZE", model.ROI_SIZE),
            "interactions": model.INTERACTIONS,
            "box_position": model.BOX_POSITION,
            "fast_path": cfg.MODEL.FAST_PATH,
        }

    @region
    def forward(
        self, queries: Tensor, boxes: Tensor, rois: Tensor, allowed: Tensor | None = None
    ) -> tuple[Tensor, Predictions]:
        """Refine (B, N, C) queries, given their boxes and those boxes' (B, N, T, C) features."""
        position = self.box_position(boxes) if self.box_position else None
        queries = self.self_attention(queries, position, allowed)
        queries = self.feed_forward(self.cross_attention(queries, rois))
        logits = self.classifier(self.class_tower(queries))
        boxes = apply_deltas(boxes, self.deltas(self.box_tower(queries)))
        return queries, Predictions(logits, boxes)


class Decoder(nn.Module):
    """S stages with their own weights. Queries keep their gradient between stages; boxes do not."""

    @configurable
    def __init__(
        self,
        *,
        stages: Sequence[Stage],
        roi_size: int,
        roi_samples: int = 2,
        fast_path: bool = True,
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.roi_size = roi_size
        self.pool = partial(roi_align_gather if fast_path else roi_align_plain, samples=roi_samples)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        count = positive("MODEL.IGOFORMER.NUM_STAGES", cfg.MODEL.IGOFORMER.NUM_STAGES)
        return {
            "stages": [Stage(cfg) for _ in range(count)],
            "roi_size": cfg.MODEL.IGOFORMER.ROI_SIZE,
            "roi_samples": positive("MODEL.IGOFORMER.ROI_SAMPLES", cfg.MODEL.IGOFORMER.ROI_SAMPLES),
            "fast_path": cfg.MODEL.FAST_PATH,
        }

    def forward(
        self, pyramid: Pyramid, queries: Tensor, boxes: Tensor, allowed: Tensor | None = None
    ) -> Predictions:
        """Return all stages' predictions, (S, B, N, ...)."""
        stages, queries = [], queries.float()
        for stage in self.stages:
            boxes = boxes.detach()
            rois = self.pool(pyramid, boxes, self.roi_size)
            queries, predictions = stage(queries, boxes, rois, allowed)
            stages.append(predictions)
            boxes = predictions.boxes
        return Predictions.stack(stages)
