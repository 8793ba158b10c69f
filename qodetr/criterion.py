"""QO-DETR's label assignment and losses (Section 4.2)."""

from dataclasses import replace
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor

from aerodet.compiling import region
from aerodet.modeling.assignment import match
from aerodet.modeling.losses import SetLoss, box_distances
from aerodet.modeling.structures import Predictions, Targets
from qodetr.boxes import generalised_iou, l1_distance
from qodetr.denoising import NoisyQueries


def targets_for_head(logits: Tensor, targets: Targets) -> Targets:
    """Return the targets for a head: to one with a single logit, every object is foreground."""
    return targets if logits.shape[-1] > 1 else replace(targets, classes=0 * targets.classes)


class Criterion:
    """Focal, L1 and GIoU losses on every decoder layer, the proposals and the denoising groups."""

    @configurable
    def __init__(self, *, terms: SetLoss) -> None:
        self.terms = terms

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        model = cfg.MODEL.QODETR
        terms = SetLoss(
            **box_distances(cfg, l1_distance),
            overlap=generalised_iou,
            cost_weights=(model.CLASS_COST, model.BOX_WEIGHT, model.IOU_WEIGHT),
            loss_weights=(model.CLASS_WEIGHT, model.BOX_WEIGHT, model.IOU_WEIGHT),
            iou_aware=model.IOU_AWARE,
        )
        return {"terms": terms}

    def matched_losses(
        self, layers: Predictions, proposals: Predictions | None, targets: Targets
    ) -> dict[str, Tensor]:
        """Match each decoder layer by itself, and the (1, B, N) proposals if they are given."""
        heads = [("loss", layers, targets)]
        if proposals is not None:
            heads.append(("loss_proposal", proposals, targets_for_head(proposals.logits, targets)))
        costs = torch.cat(
            [
                self.terms.costs(predictions, head_targets).sum(0)
                for _, predictions, head_targets in heads
            ]
        )
        matches, count = match(costs, targets.counts), len(layers.boxes)
        losses: dict[str, Tensor] = {}
        for (prefix, predictions, head_targets), stages in zip(
            heads, (slice(count), slice(count, None)), strict=False
        ):
            losses |= self.terms.losses(predictions, head_targets, matches.stages(stages), prefix)
        return losses

    def denoising_losses(self, layers: Predictions, noisy: NoisyQueries) -> dict[str, Tensor]:
        """Positives must reconstruct their object's box and class, and negatives predict none."""
        truth = noisy.truth
        losses, overlap = self.terms.box_losses(
            layers.boxes, truth.boxes, truth.weights * noisy.positive, "loss_denoising"
        )
        return {"loss_denoising_cls": self._class_loss(layers.logits, overlap, noisy)} | losses

    @region
    def _class_loss(self, logits: Tensor, overlap: Tensor, noisy: NoisyQueries) -> Tensor:
        truth = noisy.truth
        quality = (overlap if self.terms.iou_aware else 1.0) * noisy.positive
        is_class = truth.classes[..., None] == torch.arange(logits.shape[-1], device=logits.device)
        class_targets = (is_class * quality[..., None]).expand_as(logits)
        return (self.terms.class_losses(logits, class_targets).sum(-1) * truth.weights).sum()
