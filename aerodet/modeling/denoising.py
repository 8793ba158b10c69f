"""What denoising queries share: which object each one copies, and whom it may attend to."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aerodet.modeling.structures import Targets


class Copies(NamedTuple):
    """The objects that (B, n) denoising queries copy.

    `weights` make a sum over the queries count each object of the batch once, however many copies
    it has. They are 0 where a query copies nothing.
    """

    boxes: Tensor
    classes: Tensor
    weights: Tensor


def copy_objects(targets: Targets, slots: int, *, repeat: bool) -> Copies:
    """Deal each image's objects, in random order, into `slots` queries.

    Objects that do not fit are left out. With `repeat` they are dealt again until all slots are
    full; without it, the rest stay empty.
    """
    slot, total = torch.arange(slots), len(targets.boxes)
    objects = torch.full((len(targets.counts), slots), total)
    weights, first = torch.zeros(objects.shape), 0
    for image, count in enumerate(targets.counts):
        if count:
            used = slots if repeat else min(count, slots)
            objects[image, :used] = first + torch.randperm(count)[slot[:used] % count]
            weights[image, :used] = count / used
        first += count
    objects, weights = (
        part.to(targets.boxes.device, non_blocking=True) for part in (objects, weights)
    )
    # Empty slots copy one more row, which is a valid box of every kind.
    boxes = F.pad(targets.boxes, (0, 0, 0, 1), value=0.5)[objects]
    return Copies(boxes, F.pad(targets.classes, (0, 1))[objects], weights / targets.normaliser)


def within_groups(sizes: Sequence[int], device: torch.device) -> Tensor:
    """Return the attention mask that lets each run of queries see only itself."""
    group = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    group = group.to(device, non_blocking=True)
    return group[:, None] == group
