"""The decoder, with Query Cascade Refinement (Section 3.3, Eq. 2 and 3).

Shapes: S layers, B images, N queries, C channels. Anchors are kept as logits, so Eq. 3 is a sum.
"""

from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from aerodet.compiling import region
from aerodet.config import positive
from aerodet.modeling.layers import (
    ExactClassifier,
    FeedForward,
    LayerNorm,
    SelfAttention,
    mlp,
    offset_head,
    sine_embedding,
    xavier,
)
from aerodet.modeling.structures import Predictions
from qodetr.attention import DeformableAttention, Memory


class DecoderLayer(nn.Module):
    @configurable
    def __init__(
        self, *, channels: int, heads: int, ffn_dim: int, cross_attention: DeformableAttention
    ) -> None:
        super().__init__()
        self.self_attention = SelfAttention(channels, heads)
        self.feed_forward = FeedForward(channels, ffn_dim)
        xavier(self)
        self.cross_attention = cross_attention

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        model = cfg.MODEL.QODETR
        return {
            "channels": model.CHANNELS,
            "heads": model.NUM_HEADS,
            "ffn_dim": positive("MODEL.QODETR.FFN_DIM", model.FFN_DIM),
            "cross_attention": DeformableAttention(cfg),
        }

    @region
    def forward(
        self,
        queries: Tensor,
        position: Tensor,
        boxes: Tensor,
        memory: Memory,
        allowed: Tensor | None,
    ) -> Tensor:
        queries = self.self_attention(queries, position, allowed)
        pixels = boxes * memory.canvas.repeat(1, 1, 2)
        return self.feed_forward(self.cross_attention(queries, position, pixels, memory))


class Decoder(nn.Module):
    """S layers that share their heads.

    Args:
        cascade: QCR. A layer's box is scored as its offset added to the previous layer's undetached
            box, so each offset also learns from the next layer's loss.
    """

    @configurable
    def __init__(
        self, *, layers: Sequence[DecoderLayer], channels: int, classes: int, cascade: bool = True
    ) -> None:
        super().__init__()
        self.layers, self.cascade = nn.ModuleList(layers), cascade
        self.position = mlp(2 * channels, channels, channels)
        xavier(self.position)
        self.norm = LayerNorm(channels)
        self.classifier = ExactClassifier(channels, classes)
        self.offsets = offset_head(channels, 4)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        model = cfg.MODEL.QODETR
        count = positive("MODEL.QODETR.DECODER_LAYERS", model.DECODER_LAYERS)
        return {
            "layers": [DecoderLayer(cfg) for _ in range(count)],
            "channels": model.CHANNELS,
            "classes": cfg.MODEL.NUM_CLASSES,
            "cascade": model.CASCADE_REFINEMENT,
        }

    def forward(
        self, memory: Memory, queries: Tensor, anchors: Tensor, allowed: Tensor | None = None
    ) -> Predictions:
        """Return all layers' predictions, (S, B, N, ...), from the first content and anchors."""
        stages = []
        for layer in self.layers:
            start = anchors.detach()  # b of Eq. 2; `anchors` is b'
            boxes = start.sigmoid()
            position = self.position(sine_embedding(boxes, queries.shape[-1] // 2))
            queries = layer(queries, position, boxes, memory, allowed)
            output = self.norm(queries)
            offset = self.offsets(output)  # Δb
            scored = (anchors if self.cascade else start) + offset
            stages.append(Predictions(self.classifier(output), scored.sigmoid()))
            anchors = start + offset
        return Predictions.stack(stages)
