"""How a query reads its RoI features (Eq. 5 to 12).

Shapes: P queries, C channels in M groups of d = C / M, T = K * K RoI positions. An interaction maps
RoI features (P, M, T, d) to new ones, under `filter_size` numbers that the query generates.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from aerodet.config import choice
from aerodet.errors import AerodetError
from aerodet.modeling.layers import LayerNorm, sine_embedding
from aerodet.ops.accelerator import runs_triton
from igoformer.fused import interactions


class MultiGroupInteraction(nn.Module):
    """MDI: each group's features pass through that group's own d x d filter."""

    def __init__(self, groups: int, width: int) -> None:
        super().__init__()
        self.filter_size = groups * width * width
        self.norm = LayerNorm(width)

    def forward(self, rois: Tensor, filters: Tensor) -> Tensor:
        _, groups, _, width = rois.shape
        return self.norm(rois @ filters.view(-1, groups, width, width)).relu_()


class GeometryAugmentation(nn.Module):
    """IGA: add an embedding of how each RoI position correlates with all the others."""

    position: Tensor

    def __init__(self, groups: int, width: int, roi_size: int) -> None:
        super().__init__()
        self.filter_size = groups * width * width
        self.project_a = nn.Linear(width, width, bias=False)
        self.project_b = nn.Linear(width, width, bias=False)
        self.embed = nn.Linear(roi_size**2, width)
        self.norm = LayerNorm(width)
        steps = (torch.arange(roi_size) + 0.5) / roi_size
        position = sine_embedding(torch.cartesian_prod(steps, steps), width // 2)
        self.register_buffer("position", position, persistent=False)

    def correlations(self, rois: Tensor) -> Tensor:
        """Eq. 6: (P, M, T, T), each row a distribution over the positions."""
        with_position = rois + self.position.to(rois.dtype)
        a, b = self.project_a(with_position), self.project_b(with_position)
        return (a / math.sqrt(rois.shape[-1]) @ b.transpose(-1, -2)).softmax(-1)

    def forward(self, rois: Tensor, filters: Tensor) -> Tensor:
        _, groups, _, width = rois.shape
        geometry = self.embed(self.correlations(rois))  # Eq. 7
        filtered = geometry @ filters.view(-1, groups, width, width)  # Eq. 8
        return self.norm(rois + filtered).relu_()  # Eq. 9


class DynamicInteraction(nn.Module):
    """Sparse R-CNN's layer, the baseline: two generated filters, d to d / 4 and back."""

    def __init__(self, groups: int, width: int) -> None:
        super().__init__()
        self.filter_size = 2 * groups * width * (width // 4)
        self.inner_norm = LayerNorm(width // 4)
        self.norm = LayerNorm(width)

    def forward(self, rois: Tensor, filters: Tensor) -> Tensor:
        _, groups, _, width = rois.shape
        down, up = filters.chunk(2, -1)
        inner = self.inner_norm(rois @ down.view(-1, groups, width, width // 4)).relu_()
        return self.norm(inner @ up.view(-1, groups, width // 4, width)).relu_()


class CrossAttention(nn.Module):
    """Runs the interactions in turn on each group (Eq. 10, 11) and joins the groups (Eq. 12).

    Args:
        fuse: on a GPU in bf16, run MDI and IGA as one kernel, if their sizes fit its registers.
            Otherwise a GPU computes them again in the backward pass, as that kernel does: their
            intermediate values would take more memory than all the rest of the model's.
    """

    def __init__(
        self, channels: int, groups: int, roi_size: int, kinds: Sequence[str], fuse: bool = False
    ) -> None:
        super().__init__()
        if groups < 1 or channels % (4 * groups):
            raise AerodetError(
                f"MODEL.IGOFORMER.NUM_GROUPS must split the {channels} channels into multiples "
                f"of 4; {groups} does not."
            )
        if not kinds:
            raise AerodetError("MODEL.IGOFORMER.INTERACTIONS must name at least one.")
        self.groups, width = groups, channels // groups
        self.recompute = fuse
        self.fuse = fuse and tuple(kinds) == ("MDI", "IGA") and width in (16, 32) and roi_size <= 8
        builders = {
            "MDI": lambda: MultiGroupInteraction(groups, width),
            "IGA": lambda: GeometryAugmentation(groups, width, roi_size),
            "DI": lambda: DynamicInteraction(groups, width),
        }
        steps: list[Any] = [
            builders[choice("Each interaction", kind, list(builders))]() for kind in kinds
        ]
        self.steps: Any = nn.ModuleList(steps)
        self.filter_sizes = [step.filter_size for step in steps]
        self.generate = nn.Linear(channels, sum(self.filter_sizes))
        self.join = nn.Linear(roi_size**2 * channels, channels)
        self.join_norm = LayerNorm(channels)
        self.norm = LayerNorm(channels)

    def forward(self, queries: Tensor, rois: Tensor) -> Tensor:
        """Refine (B, N, C) queries with their (B, N, T, C) RoI features."""
        rois, filters = self.prepare(queries, rois)
        fused = (
            self.fuse and rois.dtype == filters.dtype == torch.bfloat16 and runs_triton(rois.device)
        )
        if fused:
            groups = self.interact_fused(rois, filters)
        elif self.recompute and rois.is_cuda and torch.is_grad_enabled():
            groups = checkpoint(
                self.interact, rois, filters, use_reentrant=False, preserve_rng_state=False
            )
        else:
            groups = self.interact(rois, filters)
        joined = self.join_norm(self.join(groups.flatten(1))).relu_()
        return self.norm(queries + joined.view(queries.shape))

    def prepare(self, queries: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
        """Return the RoI features in groups, (P, T, M, d), and each query's filters."""
        groups = rois.flatten(0, 1).unflatten(-1, (self.groups, -1))
        return groups, self.generate(queries.flatten(0, 1))

    def interact(self, rois: Tensor, filters: Tensor) -> Tensor:
        """Map (P, T, M, d) RoI features to (P, M, T, d), under all the steps' filters."""
        groups = rois.transpose(1, 2)
        for step, step_filters in zip(
            self.steps, filters.split(self.filter_sizes, -1), strict=True
        ):
            groups = step(groups, step_filters)
        return groups

    def interact_fused(self, rois: Tensor, filters: Tensor) -> Tensor:
        """The same through one kernel, which takes the weights as rows of one matrix."""
        mdi, iga = self.steps
        matrices = iga.project_a.weight.T, iga.project_b.weight.T, iga.embed.weight.T
        vectors = mdi.norm.weight, mdi.norm.bias, iga.embed.bias, iga.norm.weight, iga.norm.bias
        shared = torch.cat([*matrices, torch.stack(vectors), iga.position])
        return interactions(rois, filters, shared)
