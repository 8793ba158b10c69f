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
from aerodet.ops.pyramid import Layout
from qodetr.attention import Memory
from qodetr.boxes import from_corners, to_corners
from qodetr.criterion import Criterion, targets_for_head
from qodetr.decoder import Decoder
from qodetr.denoising import GroupDenoising, attention_mask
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
        pixels, canvas = from_corners(targets.boxes), self.encoder.canvas_of(sizes)
        targets = replace(targets, boxes=pixels / canvas[targets.images, 0].repeat(1, 2))
        inputs, losses = [images, sizes], dict[str, Tensor]()
        if self.denoising:
            noisy = self.denoising(targets)
            # A CUDA graph needs the same number of queries in every step.
            count = 2 * self.denoising.budget if self.replays(targets) else len(noisy.groups)
            inputs += noisy.decoder_inputs(count)
        logits, boxes, *proposals = self.replayed(self._training_outputs, targets, *inputs)
        layers = Predictions(logits, boxes)
        if self.denoising:
            denoised = layers.queries(slice(len(noisy.groups)))
            losses = self.criterion.denoising_losses(denoised, noisy)
            layers = layers.queries(slice(count, None))
        if self.dense_proposals <= 0:
            first = Predictions.stack([Predictions(*proposals)])
            return losses | self.criterion.matched_losses(layers, first, targets)

        logits, tokens, layout = proposals[0], proposals[1], Layout(*proposals[2:])
        positions, distances = nearest_positions(layout, pixels, self.dense_proposals)
        with self.autocast():
            features = tokens[targets.images[:, None], positions]
            boxes = self.query_proposals.boxes_at(
                layout, canvas[targets.images], features, positions
            )
        terms, head_targets = self.criterion.terms, targets_for_head(logits, targets)
        losses |= dense_losses(terms, logits, boxes, positions, distances, head_targets)
        return losses | self.criterion.matched_losses(layers, None, targets)

    def _training_outputs(self, images: Tensor, sizes: Tensor, *noisy: Tensor) -> list[Tensor]:
        """Return the layers' predictions, and then what the proposals' losses need.

        `noisy` has the denoising queries' content, anchors and groups. These queries come first.
        """
        with self.autocast():
            memory, proposals = self._propose(images, sizes)
            content, anchors, allowed = proposals.content, proposals.anchors, None
            if noisy:
                allowed = attention_mask(noisy[2], content.shape[1])
                content = torch.cat([noisy[0], content], 1)
                anchors = torch.cat([noisy[1], anchors], 1)
            layers = self.decoder(memory, content, anchors, allowed)
        if self.dense_proposals <= 0:
            return [*layers, *proposals.predictions]
        return [*layers, proposals.logits, proposals.tokens, *memory.pyramid.layout]

    def _propose(self, images: Tensor, sizes: Tensor) -> tuple[Memory, Proposals]:
        memory = self.encoder(self.backbone(images), sizes)
        return memory, self.query_proposals(memory)
