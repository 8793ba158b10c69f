"""The costs and losses of set prediction, for any kind of box. Shapes are as in `structures`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import Tensor

from aerodet.compiling import region
from aerodet.errors import AerodetError
from aerodet.modeling.structures import Matches, Predictions, Targets
from aerodet.registry import BOX_DISTANCE_REGISTRY

ALPHA, GAMMA = 0.25, 2
# Pairs of an object and a query per chunk, which bounds the memory that crowded tiles take.
_CHUNK = 1 << 20

BoxMeasure = Callable[[Tensor, Tensor], Tensor]
"""Compares predicted and true boxes (..., D) that broadcast, giving (...)."""


def check_distances(cfg: CfgNode) -> None:
    """Raise unless the box distances that the config names are registered."""
    for key in "BOX_LOSS", "BOX_COST":
        if (name := cfg.MODEL[key]) and name not in BOX_DISTANCE_REGISTRY:
            raise AerodetError(
                f"MODEL.{key}: '{name}' is not registered. Import the code that defines it."
            )


def box_distances(cfg: CfgNode, default: BoxMeasure) -> dict[str, Any]:
    """Return `SetLoss`'s two distances: those that the config names, or else `default`."""

    def missing(boxes: Tensor, truth: Tensor) -> Any:
        check_distances(cfg)  # only now, as a trained model predicts without them

    def build(name: str) -> BoxMeasure:
        return BOX_DISTANCE_REGISTRY.get(name)(cfg) if name in BOX_DISTANCE_REGISTRY else missing

    names = {"distance": cfg.MODEL.BOX_LOSS, "cost_distance": cfg.MODEL.BOX_COST}
    return {field: build(name) if name else default for field, name in names.items()}


def focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the sigmoid focal loss of each logit, for targets of 0 or 1."""
    return (ALPHA * targets + (1 - ALPHA) * (1 - targets)) * quality_focal_loss(logits, targets)


def quality_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the quality focal loss of each logit, for targets anywhere in [0, 1]."""
    logits = logits.float()
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return entropy * (targets - logits.sigmoid()) ** GAMMA


def focal_cost(logits: Tensor) -> Tensor:
    """Return the change in the focal loss when a logit's target goes from 0 to 1."""
    logits = logits.float()
    p = logits.sigmoid()
    as_object = ALPHA * (1 - p) ** GAMMA * F.softplus(-logits)
    return as_object - (1 - ALPHA) * p**GAMMA * F.softplus(logits)


@dataclass(frozen=True, kw_only=True)
class SetLoss:
    """A class term, a box distance and 1 - overlap, as matching costs and as losses.

    Attributes:
        cost_distance: replaces `distance` in matching.
        cost_weights, loss_weights: for the three terms in that order.
        iou_aware: a matched query's class target is its overlap, under the quality focal loss.
    """

    distance: BoxMeasure
    overlap: BoxMeasure
    cost_weights: tuple[float, float, float]
    loss_weights: tuple[float, float, float]
    cost_distance: BoxMeasure | None = None
    iou_aware: bool = False

    @torch.no_grad()
    def costs(self, predictions: Predictions, targets: Targets) -> Tensor:
        """Return the three weighted costs (3, S, G, N) of each object with its image's queries."""
        stages, _, queries, _ = predictions.boxes.shape
        by_class = focal_cost(predictions.logits).transpose(2, 3)
        size = max(1, _CHUNK // (stages * queries))
        columns = targets.images, targets.classes, targets.boxes[:, None]
        chunks = zip(*(column.split(size) for column in columns), strict=True)
        return torch.cat([self._costs(by_class, predictions.boxes, *part) for part in chunks], 2)

    @region
    def _costs(
        self, by_class: Tensor, boxes: Tensor, images: Tensor, classes: Tensor, truth: Tensor
    ) -> Tensor:
        boxes = boxes[:, images]
        terms = (
            by_class[:, images, classes],
            (self.cost_distance or self.distance)(boxes, truth),
            1 - self.overlap(boxes, truth),
        )
        return torch.stack([w * term for w, term in zip(self.cost_weights, terms, strict=True)])

    def losses(
        self,
        predictions: Predictions,
        targets: Targets,
        matches: Matches,
        prefix: str = "loss",
    ) -> dict[str, Tensor]:
        """Return the three weighted losses, summed over the stages."""
        weight = 1 / targets.normaliser
        stages = torch.arange(len(matches.queries), device=matches.queries.device)[:, None]
        matched = stages, targets.images[matches.objects], matches.queries
        losses, overlap = self.box_losses(
            predictions.boxes[matched], targets.boxes[matches.objects], weight, prefix
        )
        class_targets = torch.zeros_like(predictions.logits)
        class_targets[*matched, targets.classes[matches.objects]] = (
            overlap if self.iou_aware else torch.ones_like(overlap)
        )
        return {
            f"{prefix}_cls": weight * self.class_loss(predictions.logits, class_targets)
        } | losses

    @region
    def class_loss(self, logits: Tensor, class_targets: Tensor) -> Tensor:
        return self.class_losses(logits, class_targets).sum()

    def class_losses(self, logits: Tensor, class_targets: Tensor) -> Tensor:
        """Return each logit's weighted loss."""
        loss = quality_focal_loss if self.iou_aware else focal_loss
        return self.loss_weights[0] * loss(logits, class_targets)

    def box_losses(
        self, boxes: Tensor, truth: Tensor, weight: Tensor, prefix: str
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the two box losses, summed under a `weight` per pair, and each pair's overlap."""
        shape = boxes.shape[:-1]
        # Flatten the pairs, so that one compiled region serves every kind of loss.
        boxes, truth = (t.expand_as(boxes).flatten(0, -2).contiguous() for t in (boxes, truth))
        weight = weight.expand(shape).flatten().contiguous()
        box, iou, quality = self._box_losses(boxes, truth, weight)
        return {f"{prefix}_box": box, f"{prefix}_iou": iou}, quality.view(shape)

    @region
    def _box_losses(self, boxes: Tensor, truth: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        overlap = self.overlap(boxes, truth)
        box = self.loss_weights[1] * (weight * self.distance(boxes, truth)).sum()
        iou = self.loss_weights[2] * (weight * (1 - overlap)).sum()
        return box, iou, overlap.detach().clamp(min=0)
