"""Group Denoising (Section 3.2, Eq. 1).

Shapes: B images, P groups, M objects per group, N matching queries. The n = P * 2 * M denoising
queries are ordered by group, then positives before negatives.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from aerodet.config import positive
from aerodet.modeling.denoising import Copies, Noise, copy_objects
from aerodet.modeling.layers import ClassLayer
from aerodet.modeling.structures import Targets
from qodetr.boxes import from_corners, to_corners, to_logits


class ClassEmbedding(nn.Embedding, ClassLayer):
    """The content of a denoising query of each class."""


class NoisyQueries(NamedTuple):
    """`content` (B, n, C) and `anchors` (B, n, 4) as logits, and what they should become.

    `positive` (n,) marks the queries that are to reconstruct their object; the others are to find
    none. `groups` (n,) is the group of each.
    """

    content: Tensor
    anchors: Tensor
    truth: Copies
    positive: Tensor
    groups: Tensor

    def decoder_inputs(self, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the content, anchors and groups, padded to a length with a group of its own."""
        extra = length - len(self.groups)
        content, anchors = (F.pad(part, (0, 0, 0, extra)) for part in (self.content, self.anchors))
        return content, anchors, F.pad(self.groups, (0, extra), value=length)


def attention_mask(groups: Tensor, matching_queries: int) -> Tensor:
    """Return which queries may attend to which, (n + N, n + N): the opposite of Eq. 1's mask."""
    groups = F.pad(groups, (0, matching_queries), value=-1)
    return (groups[:, None] == groups) | (groups < 0)


class GroupDenoising(nn.Module):
    """Makes at most 2 * `budget` queries per image, however many objects it has.

    The step's image with the most objects sets M, and so the number of groups. An image with more
    objects than the budget gives a random sample of them.
    """

    @configurable
    def __init__(
        self,
        *,
        channels: int,
        classes: int,
        budget: int = 100,
        positive_noise: float = 1.0,
        negative_noise: float = 2.0,
        class_noise: float = 0.25,
    ) -> None:
        super().__init__()
        self.budget, self.class_noise = budget, class_noise
        self.positive_noise, self.negative_noise = positive_noise, negative_noise
        self.embedding = ClassEmbedding(classes, channels)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        noise = cfg.MODEL.QODETR.DENOISING
        return {
            "channels": cfg.MODEL.QODETR.CHANNELS,
            "classes": cfg.MODEL.NUM_CLASSES,
            "budget": positive("MODEL.QODETR.DENOISING.BUDGET", noise.BUDGET),
            "positive_noise": noise.POSITIVE_NOISE,
            "negative_noise": noise.NEGATIVE_NOISE,
            "class_noise": noise.CLASS_NOISE,
        }

    def forward(self, targets: Targets) -> NoisyQueries:
        noise = Noise(targets)
        size = min(max(1, *noise.step_counts), self.budget)  # M
        groups, device = self.budget // size, targets.boxes.device  # P
        once = copy_objects(targets, size, noise, repeat=False)
        slots = torch.arange(2 * groups * size, device=device)
        truth = Copies(*(part[:, slots % size] for part in once))
        positive = slots // size % 2 == 0

        redrawn = noise.uniform(len(slots)) < self.class_noise
        drawn = noise.integers(self.embedding.num_embeddings, len(slots))
        content = self.embedding(torch.where(redrawn, drawn, truth.classes))
        anchors = to_logits(self.add_noise(truth.boxes, positive, noise))

        truth = truth._replace(weights=truth.weights / groups)
        return NoisyQueries(content, anchors, truth, positive, slots // (2 * size))

    def add_noise(self, boxes: Tensor, positive: Tensor, noise: Noise) -> Tensor:
        """Move each edge by under λ1 half-sides for a positive, by λ1 to λ2 for a negative."""
        draw = noise.uniform(*boxes.shape[1:])
        inner, outer = self.positive_noise, self.negative_noise
        amount = torch.where(positive[:, None], draw * inner, inner + draw * (outer - inner))
        sign = 2 * noise.integers(2, *boxes.shape[1:]) - 1
        half_sides = torch.cat([boxes[..., 2:], boxes[..., 2:]], -1) / 2
        return from_corners((to_corners(boxes) + sign * amount * half_sides).clamp(0, 1))
