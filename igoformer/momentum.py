"""Momentum-based Bipartite Matching (Eq. 13 to 16).

Shapes: S stages, B images, N queries, G objects in the batch.
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from torch import Tensor

from aerodet.compiling import region
from aerodet.config import choice
from aerodet.geometry.box_iou import iou
from aerodet.modeling.structures import Predictions


class Momentum:
    """Smooths the matching costs over the stages, so that an object tends to keep its query."""

    @configurable
    def __init__(self, *, smoothing: str, alpha: float = 0.8, fixed_factor: float = 0.5) -> None:
        self.smoothing, self.alpha, self.fixed_factor = smoothing, alpha, fixed_factor

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        matching, key = cfg.MODEL.IGOFORMER.MATCHING, "MODEL.IGOFORMER.MATCHING.SMOOTHING"
        return {
            "smoothing": choice(key, matching.SMOOTHING, ("none", "fixed", "adaptive")),
            "alpha": matching.ALPHA,
            "fixed_factor": matching.FIXED_FACTOR,
        }

    @torch.no_grad()
    def factors(self, stages: Predictions) -> Tensor:
        """Return η (3, S - 1, B, N) for the class, box and IoU costs from the second stage on."""
        if self.smoothing != "adaptive":
            factor = self.fixed_factor if self.smoothing == "fixed" else 0.0
            return stages.boxes.new_full((3, *stages.boxes[1:].shape[:3]), factor)
        # Sigmoid scores do not sum to one, so a zero logit stands for the background.
        log_p = F.pad(stages.logits, (0, 1)).log_softmax(-1)
        divergence = (log_p[1:].exp() * (log_p[1:] - log_p[:-1])).sum(-1)
        for_class = 1 - torch.exp(-self.alpha * divergence)  # Eq. 14
        for_location = 1 - iou(stages.boxes[1:], stages.boxes[:-1])  # Eq. 15
        return torch.stack([for_class, for_location, for_location])

    @region
    def __call__(self, costs: Tensor, stages: Predictions, images: Tensor) -> Tensor:
        """Eq. 16: turn the three weighted costs (3, S, G, N) into the (S, G, N) to match by.

        The average starts from the first stage's own costs. Starting from zero, as the paper has
        it, would make a query that moved a lot look cheap for every object.
        """
        running = [costs[:, 0]]
        for stage, eta in enumerate(self.factors(stages).unbind(1), 1):
            eta = eta[:, images]
            running.append(eta * running[-1] + (1 - eta) * costs[:, stage])  # Eq. 13
        return torch.stack([three.sum(0) for three in running])
