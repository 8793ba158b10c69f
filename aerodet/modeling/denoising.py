"""What denoising queries share: their noise, and which object each one copies."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aerodet.modeling.structures import Targets


class Copies(NamedTuple):
    """The objects that (B, n) denoising queries copy.

    `weights` are loss weights: each object of the batch counts once, however many copies it has.
    They are 0 where a query copies nothing.
    """

    boxes: Tensor
    classes: Tensor
    weights: Tensor


class Noise:
    """Random numbers for a batch's images, which do not depend on gradient accumulation.

    Each pass draws the whole step's numbers from the step's seed, and keeps its own images' rows.
    """

    def __init__(self, targets: Targets) -> None:
        step, self._device = targets.step, targets.boxes.device
        self.step_counts, first = (step.counts, step.first) if step else (targets.counts, 0)
        self._rows = slice(first, first + len(targets.counts))
        self._generators = {
            device: torch.Generator(device).manual_seed(step.seed) if step else None
            for device in (torch.device("cpu"), self._device)
        }

    def orders(self) -> list[Tensor]:
        """Return a random order of each image's objects, on the host."""
        generator = self._generators[torch.device("cpu")]
        return [torch.randperm(n, generator=generator) for n in self.step_counts][self._rows]

    def uniform(self, *shape: int) -> Tensor:
        """Return (B, *shape) numbers from 0 to 1."""
        size, generator = (len(self.step_counts), *shape), self._generators[self._device]
        return torch.rand(size, generator=generator, device=self._device)[self._rows]

    def integers(self, end: int, *shape: int) -> Tensor:
        """Return (B, *shape) integers from 0 to `end` - 1."""
        size, generator = (len(self.step_counts), *shape), self._generators[self._device]
        return torch.randint(end, size, generator=generator, device=self._device)[self._rows]


def copy_objects(targets: Targets, slots: int, noise: Noise, *, repeat: bool) -> Copies:
    """Assign each image's objects, in random order, to `slots` queries.

    Objects that do not fit are left out. With `repeat` they are repeated until all slots are
    full; without it, the rest stay empty.
    """
    slot, total = torch.arange(slots), len(targets.boxes)
    objects = torch.full((len(targets.counts), slots), total)
    weights, first = torch.zeros(objects.shape), 0
    for image, order in enumerate(noise.orders()):
        if count := len(order):
            used = slots if repeat else min(count, slots)
            objects[image, :used] = first + order[slot[:used] % count]
            weights[image, :used] = count / used
        first += count
    objects, weights = (
        part.to(targets.boxes.device, non_blocking=True) for part in (objects, weights)
    )
    # Empty slots copy a padding row, which is a valid box of every kind.
    boxes = F.pad(targets.boxes, (0, 0, 0, 1), value=0.5)[objects]
    return Copies(boxes, F.pad(targets.classes, (0, 1))[objects], weights / targets.normaliser)
