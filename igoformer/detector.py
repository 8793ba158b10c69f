"""The IGOFormer meta-architecture (Fig. 4)."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.structures import RotatedBoxes
from torch import Tensor

import aerodet.modeling.backbone  # noqa: F401  (registers the timm backbones)
from aerodet.modeling.denoising import Noise, copy_objects, within_groups
from aerodet.modeling.dense import dense_losses, nearest_positions
from aerodet.modeling.detector import QueryDetector
from aerodet.modeling.layers import pick
from aerodet.modeling.structures import Predictions, Targets
from aerodet.ops.pyramid import Pyramid
from igoformer.boxes import jitter
from igoformer.criterion import Criterion
from igoformer.decoder import Decoder
from igoformer.proposals import ProposalNetwork, Proposals


@META_ARCH_REGISTRY.register()
class IGOFormer(QueryDetector):
    """Backbone, proposal network and decoder. It needs no NMS.

    `dense_proposals` and `noisy_queries` are our training options; see `igoformer.config`.
    """

    box_type = RotatedBoxes

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        proposal_network: ProposalNetwork,
        decoder: Decoder,
        criterion: Criterion,
        dense_proposals: int = 0,
        noisy_queries: int = 0,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.backbone = backbone.to(memory_format=self.memory_format)
        self.proposal_network, self.decoder, self.criterion = proposal_network, decoder, criterion
        self.dense_proposals, self.noisy_queries = dense_proposals, noisy_queries

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return super().from_config(cfg) | {
            "backbone": build_backbone(cfg),
            "proposal_network": ProposalNetwork(cfg),
            "decoder": Decoder(cfg),
            "criterion": Criterion(cfg),
            "dense_proposals": cfg.MODEL.IGOFORMER.DENSE_PROPOSALS,
            "noisy_queries": cfg.MODEL.IGOFORMER.NOISY_QUERIES,
        }

    def all_stages(self, images: Tensor, sizes: Tensor) -> Predictions:
        with self.autocast():
            pyramid, proposals = self._propose(images, sizes)
            return self.decoder(pyramid, proposals.queries, proposals.predictions.boxes)

    def losses(self, images: Tensor, sizes: Tensor, targets: Targets) -> dict[str, Tensor]:
        with self.autocast():
            pyramid, proposals = self._propose(images, sizes)
            if self.noisy_queries > 0:
                stages, losses = self._decode_with_noise(pyramid, proposals, targets)
            else:
                stages = self.decoder(pyramid, proposals.queries, proposals.predictions.boxes)
                losses = {}
        if self.dense_proposals <= 0:
            first = Predictions.stack([proposals.predictions])
            return losses | self.criterion.matched_losses(stages, first, targets)
        positions, distances = nearest_positions(
            pyramid.layout, targets.boxes, self.dense_proposals
        )
        with self.autocast():
            boxes = self.proposal_network.boxes_at(pyramid, targets.images[:, None], positions)
        losses |= dense_losses(
            self.criterion.terms, proposals.logits, boxes, positions, distances, targets
        )
        return losses | self.criterion.matched_losses(stages, None, targets)

    def _propose(self, images: Tensor, sizes: Tensor) -> tuple[Pyramid, Proposals]:
        maps, shapes = self.backbone(images), self.backbone.output_shape()
        pyramid = Pyramid([maps[name] for name in shapes], [s.stride for s in shapes.values()])
        return pyramid, self.proposal_network(pyramid, sizes)

    def _decode_with_noise(
        self, pyramid: Pyramid, proposals: Proposals, targets: Targets
    ) -> tuple[Predictions, dict[str, Tensor]]:
        """Decode jittered labels beside the proposals, unseen by them, and score their repair."""
        noise = Noise(targets)
        copies = copy_objects(targets, self.noisy_queries, noise, repeat=True)
        noisy = jitter(copies.boxes, noise.uniform(self.noisy_queries, 5))
        features = pick(pyramid.table, nearest_positions(pyramid.layout, noisy, 1)[0][..., 0])
        count = proposals.queries.shape[1]
        stages = self.decoder(
            pyramid,
            torch.cat([proposals.queries, features], 1),
            torch.cat([proposals.predictions.boxes, noisy], 1),
            within_groups([count, self.noisy_queries], self.device),
        )
        repaired = stages.queries(slice(count, None)).boxes
        terms = self.criterion.terms
        losses, _ = terms.box_losses(repaired, copies.boxes, copies.weights, "loss_noisy")
        return stages.queries(slice(count)), losses
