"""The QO-DETR meta-architecture (Fig. 1)."""

from dataclasses import replace
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.structures import Boxes
from torch import Tensor

import aerodet.modeling.backbone  # noqa: F401  (registers the timm backbones)
from aerodet.modeling.dense import dense_losses, nearest_positions
from aerodet.modeling.detector import QueryDetector
from aerodet.modeling.structures import Predictions, Targets
from qodetr.attention import Memory
from qodetr.boxes import from_corners, to_corners
from qodetr.criterion import Criterion, as_seen_by
from qodetr.decoder import Decoder
from qodetr.denoising import GroupDenoising
from qodetr.encoder import Encoder
from qodetr.proposals import Proposals, QueryProposals


@META_ARCH_REGISTRY.register()
class QODETR(QueryDetector):
    """Backbone, deformable encoder, query proposals and decoder. It needs no NMS.

    `dense_proposals` is a training option of ours; see `qodetr.config`.
    """

    box_type = Boxes

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        encoder: Encoder,
        query_proposals: QueryProposals,
        decoder: Decoder,
        denoising: GroupDenoising | None,
        criterion: Criterion,
        dense_proposals: int = 0,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.backbone = backbone.to(memory_format=self.memory_format)
        self.encoder, self.query_proposals, self.decoder = encoder, query_proposals, decoder
        self.denoising, self.criterion = denoising, criterion
        self.dense_proposals = dense_proposals

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        backbone = build_backbone(cfg)
        return super().from_config(cfg) | {
            "backbone": backbone,
            "encoder": Encoder(cfg, backbone.output_shape()),
            "query_proposals": QueryProposals(cfg),
            "decoder": Decoder(cfg),
            "denoising": GroupDenoising(cfg) if cfg.MODEL.QODETR.GROUP_DENOISING else None,
            "criterion": Criterion(cfg),
            "dense_proposals": cfg.MODEL.QODETR.DENSE_PROPOSALS,
        }

    def all_stages(self, images: Tensor, sizes: Tensor) -> Predictions:
        with self.autocast():
            memory, proposals = self._propose(images, sizes)
            logits, boxes = self.decoder(memory, proposals.content, proposals.anchors)
        return Predictions(logits, to_corners(boxes) * memory.canvas.repeat(1, 1, 2))

    def losses(self, images: Tensor, sizes: Tensor, targets: Targets) -> dict[str, Tensor]:
        with self.autocast():
            memory, proposals = self._propose(images, sizes)
            pixels = from_corners(targets.boxes)
            targets = replace(targets, boxes=pixels / memory.canvas[targets.images, 0].repeat(1, 2))
            layers, losses = self._decode(memory, proposals, targets)
        if self.dense_proposals <= 0:
            first = Predictions.stack([proposals.predictions])
            return losses | self.criterion.matched_losses(layers, first, targets)

        places, distances = nearest_positions(memory.pyramid.layout, pixels, self.dense_proposals)
        with self.autocast():
            boxes = self.query_proposals.boxes_at(memory, proposals.tokens, targets.images, places)
        terms, seen = self.criterion.terms, as_seen_by(proposals.logits, targets)
        losses |= dense_losses(terms, proposals.logits, boxes, places, distances, seen)
        return losses | self.criterion.matched_losses(layers, None, targets)

    def _propose(self, images: Tensor, sizes: Tensor) -> tuple[Memory, Proposals]:
        memory = self.encoder(self.backbone(images), sizes)
        return memory, self.query_proposals(memory)

    def _decode(
        self, memory: Memory, proposals: Proposals, targets: Targets
    ) -> tuple[Predictions, dict[str, Tensor]]:
        """Return the matching queries' predictions, and the denoising groups' losses."""
        if self.denoising is None:
            return self.decoder(memory, proposals.content, proposals.anchors), {}
        noisy = self.denoising(targets, proposals.content.shape[1])
        layers = self.decoder(
            memory,
            torch.cat([noisy.content, proposals.content], 1),
            torch.cat([noisy.anchors, proposals.anchors], 1),
            noisy.allowed,
        )
        count = len(noisy.positive)
        losses = self.criterion.denoising_losses(layers.queries(slice(count)), noisy)
        return layers.queries(slice(count, None)), losses
