"""The IGOFormer meta-architecture (Fig. 4)."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.structures import RotatedBoxes
from torch import Tensor

import aerodet.modeling.backbone  # noqa: F401  (registers the timm backbones)
from aerodet.modeling.denoising import Noise, copy_objects
from aerodet.modeling.dense import dense_losses, nearest_positions
from aerodet.modeling.detector import QueryDetector
from aerodet.modeling.layers import pick
from aerodet.modeling.structures import Predictions, Targets
from aerodet.ops.pyramid import Layout, Pyramid
from igoformer.boxes import jitter
from igoformer.criterion import Criterion
from igoformer.decoder import Decoder
from igoformer.heading import LABELS_PER_IMAGE, HeadingHead, as_if_detected
from igoformer.proposals import ProposalNetwork, Proposals


@META_ARCH_REGISTRY.register()
class IGOFormer(QueryDetector):
    """Backbone, proposal network and decoder. It needs no NMS.

    `dense_proposals` and `noisy_queries` are our training options; see `igoformer.config`.
    With a `heading_head`, the top side of each label and of each final box is the object's front.
    """

    box_type = RotatedBoxes
    learns_heading = True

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
        heading_head: HeadingHead | None = None,
        heading_weight: float = 1,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.backbone = backbone.to(memory_format=self.memory_format)
        self.proposal_network, self.decoder, self.criterion = proposal_network, decoder, criterion
        self.dense_proposals, self.noisy_queries = dense_proposals, noisy_queries
        self.heading_head, self.heading_weight = heading_head, heading_weight

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        parts = super().from_config(cfg) | {
            "backbone": build_backbone(cfg),
            "proposal_network": ProposalNetwork(cfg),
            "decoder": Decoder(cfg),
            "criterion": Criterion(cfg),
            "dense_proposals": cfg.MODEL.IGOFORMER.DENSE_PROPOSALS,
            "noisy_queries": cfg.MODEL.IGOFORMER.NOISY_QUERIES,
        }
        if cfg.MODEL.HEADING:
            parts["heading_head"] = HeadingHead(cfg.MODEL.FPN.OUT_CHANNELS, cfg.MODEL.FAST_PATH)
            parts["heading_weight"] = cfg.MODEL.IGOFORMER.HEADING_WEIGHT
        return parts

    def all_stages(self, images: Tensor, sizes: Tensor) -> Predictions:
        with self.autocast():
            pyramid, proposals = self._propose(images, sizes)
            stages = self.decoder(pyramid, proposals.queries, proposals.predictions.boxes)
            if self.heading_head is None:
                return stages
            last = self.heading_head.facing_front(pyramid, stages.boxes[-1])
        return stages._replace(boxes=torch.cat([stages.boxes[:-1], last[None]]))

    def losses(self, images: Tensor, sizes: Tensor, targets: Targets) -> dict[str, Tensor]:
        inputs, terms, losses = [images, sizes], self.criterion.terms, dict[str, Tensor]()
        if count := max(0, self.noisy_queries):
            noise = Noise(targets)
            copies = copy_objects(targets, count, noise, repeat=True)
            inputs.append(jitter(copies.boxes, noise.uniform(count, 5)))
        if self.heading_head is not None:
            noise = Noise(targets)
            labels = copy_objects(targets, LABELS_PER_IMAGE, noise, repeat=True)
            inputs.append(as_if_detected(labels.boxes, noise.uniform(LABELS_PER_IMAGE, 5)))
        logits, boxes, *proposals = self.replayed(self._training_outputs, targets, *inputs)
        stages = Predictions(logits, boxes)
        if count:
            denoised = stages.queries(slice(-count, None)).boxes
            losses, _ = terms.box_losses(denoised, copies.boxes, copies.weights, "loss_noisy")
            stages = stages.queries(slice(-count))
        if self.heading_head is not None:
            entropy = -proposals.pop().log_softmax(-1)[..., 0]
            losses["loss_heading"] = self.heading_weight * (labels.weights * entropy).sum()
        if self.dense_proposals <= 0:
            first = Predictions.stack([Predictions(*proposals)])
            return losses | self.criterion.matched_losses(stages, first, targets)

        logits, table, layout = proposals[0], proposals[1], Layout(*proposals[2:])
        positions, distances = nearest_positions(layout, targets.boxes, self.dense_proposals)
        with self.autocast():
            features = table[targets.images[:, None], positions]
            boxes = self.proposal_network.boxes_at(layout, features, positions)
        losses |= dense_losses(terms, logits, boxes, positions, distances, targets)
        return losses | self.criterion.matched_losses(stages, None, targets)

    def _training_outputs(self, images: Tensor, sizes: Tensor, *jittered: Tensor) -> list[Tensor]:
        """Return the stages' predictions, what the proposals' losses need, and any front logits.

        `jittered` has the labels for the noisy queries and then those for the heading head, if the
        model has these. Noisy queries come after the proposals, and the two sets do not attend to
        each other.
        """
        with self.autocast():
            pyramid, proposals = self._propose(images, sizes)
            queries, boxes, allowed = proposals.queries, proposals.predictions.boxes, None
            if self.noisy_queries > 0:
                noisy = jittered[0]
                nearest = nearest_positions(pyramid.layout, noisy, 1)[0][..., 0]
                queries = torch.cat([queries, pick(pyramid.table, nearest)], 1)
                is_noisy = torch.arange(queries.shape[1], device=self.device) >= boxes.shape[1]
                boxes, allowed = torch.cat([boxes, noisy], 1), is_noisy[:, None] == is_noisy
            stages = self.decoder(pyramid, queries, boxes, allowed)
            fronts = [self.heading_head(pyramid, jittered[-1])] if self.heading_head else []
        if self.dense_proposals <= 0:
            return [*stages, *proposals.predictions, *fronts]
        return [*stages, proposals.logits, pyramid.table, *pyramid.layout, *fronts]

    def _propose(self, images: Tensor, sizes: Tensor) -> tuple[Pyramid, Proposals]:
        maps, shapes = self.backbone(images), self.backbone.output_shape()
        pyramid = Pyramid([maps[name] for name in shapes], [s.stride for s in shapes.values()])
        return pyramid, self.proposal_network(pyramid, sizes)
