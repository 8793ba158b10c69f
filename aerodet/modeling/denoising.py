"""What denoising queries share: which object each one copies, and whom it may attend to."""

from collections.abc import Sequence

import torch
from torch import Tensor


def assign_slots(counts: Sequence[int], slots: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Deal each image's objects, in random order and as often as they fit, into `slots` queries.

    Return the (B, slots) objects, numbered through the batch, and which slots hold one. Those of
    an image without objects hold none and point one past the batch's last object.
    """
    rows, first = [], 0
    for count in counts:
        order = first + torch.randperm(count) if count else torch.tensor([sum(counts)])
        rows.append(order[torch.arange(slots) % len(order)])
        first += count
    objects = torch.stack(rows).to(device, non_blocking=True)
    return objects, objects < sum(counts)


def within_groups(sizes: Sequence[int], device: torch.device) -> Tensor:
    """Return the attention mask that lets each run of queries see only itself."""
    group = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    group = group.to(device, non_blocking=True)
    return group[:, None] == group
