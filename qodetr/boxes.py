"""Anchor boxes: (cx, cy, w, h) as fractions of the canvas."""

import torch
from torch import Tensor


def to_corners(boxes: Tensor) -> Tensor:
    """Turn (cx, cy, w, h) into (x0, y0, x1, y1)."""
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centre - half, centre + half], -1)


def from_corners(corners: Tensor) -> Tensor:
    low, high = corners[..., :2], corners[..., 2:]
    return torch.cat([(low + high) / 2, high - low], -1)


def to_logits(boxes: Tensor) -> Tensor:
    """σ⁻¹ of Eq. 3. The clamp also gives a box that noise turned inside out a tiny size."""
    return torch.logit(boxes, eps=1e-3)


def l1_distance(boxes: Tensor, truth: Tensor) -> Tensor:
    return (boxes - truth).abs().sum(-1)


def generalised_iou(boxes: Tensor, truth: Tensor) -> Tensor:
    """Return the GIoU of boxes that broadcast against each other."""
    a, b = to_corners(boxes), to_corners(truth)
    low, high = torch.minimum(a, b), torch.maximum(a, b)

    def area(sides: Tensor) -> Tensor:
        return sides[..., 0] * sides[..., 1]

    intersection = area((low[..., 2:] - high[..., :2]).clamp(min=0))
    union = (area(boxes[..., 2:]) + area(truth[..., 2:]) - intersection).clamp(min=1e-12)
    hull = area(high[..., 2:] - low[..., :2]).clamp(min=1e-12)
    return intersection / union - (hull - union) / hull
