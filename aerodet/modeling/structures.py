"""The tensors that pass between a detector, its matcher and its losses.

Shapes: S stages, B images, N queries, K classes, G objects in the whole batch, D values per box.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Predictions(NamedTuple):
    """`logits` (..., B, N, K) and `boxes` (..., B, N, D), in fp32, of one stage or of S."""

    logits: Tensor
    boxes: Tensor

    @classmethod
    def stack(cls, stages: Sequence["Predictions"]) -> "Predictions":
        return cls(*(torch.stack(parts) for parts in zip(*stages, strict=True)))

    def stages(self, which: int | slice) -> "Predictions":
        return Predictions(self.logits[which], self.boxes[which])

    def queries(self, which: slice) -> "Predictions":
        return Predictions(self.logits[..., which, :], self.boxes[..., which, :])


class Step(NamedTuple):
    """The optimiser step that a batch is one pass of, under gradient accumulation.

    Attributes:
        counts: the number of objects in each of the step's images, in this process.
        first: the index of the pass's first image among those.
        seed: the seed of the denoising queries' noise.
        normaliser: as in `Targets`.
    """

    counts: list[int]
    first: int
    seed: int
    normaliser: float


@dataclass(frozen=True)
class Targets:
    """The objects of a batch, image after image: one crowded image does not pad the others.

    Attributes:
        boxes: (G, D).
        classes: (G,).
        images: (G,) the image that each object is in.
        counts: the number of objects in each image, kept on the host.
        normaliser: what summed losses are divided by: the objects of the whole step, per process.
        step: None if the batch is a whole step.
    """

    boxes: Tensor
    classes: Tensor
    images: Tensor
    counts: list[int]
    normaliser: Tensor
    step: Step | None = None


class Matches(NamedTuple):
    """P pairs per stage: `queries` (S, P) within their image, `objects` (S, P) within the batch."""

    queries: Tensor
    objects: Tensor

    def stages(self, which: slice) -> "Matches":
        return Matches(self.queries[which], self.objects[which])

    def to(self, device: torch.device) -> "Matches":
        return Matches(*(part.to(device, non_blocking=True) for part in self))
