"""Oriented boxes as tensors: angle normalisation, and an exact, differentiable IoU."""

import torch
from torch import Tensor

# Pairs per pass of `pairwise_iou`, which bounds its temporary memory.
_CHUNK = 1 << 18


def wrap(degrees: Tensor, period: float = 180) -> Tensor:
    """Return the equivalent angle that is nearest to zero."""
    return degrees - period * (degrees / period).round()


def normalise_angles(boxes: Tensor) -> Tensor:
    """Return the same (..., 5) rectangles with their angles normalised to ±45°."""
    degrees = wrap(boxes[..., 4:], 90)
    swapped = wrap(boxes[..., 4:] - degrees).abs() > 45
    sides = torch.where(swapped, boxes[..., 2:4].flip(-1), boxes[..., 2:4])
    return torch.cat([boxes[..., :2], sides, degrees], -1)


def _fraction(part: Tensor, whole: Tensor) -> Tensor:
    """Return part / whole within [0, 1], with finite gradients where `whole` is zero."""
    return (part / torch.where(whole.abs() < 1e-12, 1, whole)).clamp(0, 1)


def _clamp_segments(start: Tensor, end: Tensor, limit: Tensor) -> tuple[Tensor, ...]:
    """Clamp both ends to ±limit, and return the fraction of the segment cut off at each end."""
    inner_start, inner_end = start.clamp(-limit, limit), end.clamp(-limit, limit)
    length = end - start
    head, tail = _fraction(inner_start - start, length), _fraction(end - inner_end, length)
    return inner_start, inner_end, head, tail


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU of boxes (..., 5) that broadcast against each other. Nothing is checked.

    In the frame of `b`, where it is horizontal, Green's theorem gives the intersection area as the
    integral of clamp(x, ±w/2) dy around the outline of `a`, over the parts with |y| <= h/2. That
    needs no sorting and has no special case for sides that coincide.
    """
    dtype = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float32)
    ax, ay, aw, ah, a_degrees = a.to(dtype).unbind(-1)
    bx, by, bw, bh, b_degrees = b.to(dtype).unbind(-1)
    frame, rotation = torch.deg2rad(b_degrees), torch.deg2rad(a_degrees - b_degrees)
    cx = (ax - bx) * frame.cos() - (ay - by) * frame.sin()
    cy = (ax - bx) * frame.sin() + (ay - by) * frame.cos()
    cos, sin = rotation.cos() / 2, rotation.sin() / 2
    ux, uy, vx, vy = aw * cos, -aw * sin, ah * sin, ah * cos
    x0 = torch.stack([cx - ux - vx, cx + ux - vx, cx + ux + vx, cx - ux + vx])
    y0 = torch.stack([cy - uy - vy, cy + uy - vy, cy + uy + vy, cy - uy + vy])
    x1, y1 = x0.roll(-1, 0), y0.roll(-1, 0)

    top, bottom, head, tail = _clamp_segments(y0, y1, bh / 2)
    run = x1 - x0
    left, right, head, tail = _clamp_segments(x0 + head * run, x1 - tail * run, bw / 2)
    mean_x = (left + right + (left - right) * (head - tail)) / 2
    intersection = (mean_x * (bottom - top)).sum(0).clamp(min=0)
    union = aw * ah + bw * bh - intersection
    return (intersection / union.clamp(min=torch.finfo(dtype).tiny)).clamp(max=1)


def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the (N, M) IoU of (N, 5) and (M, 5) boxes, in float64 if either of them is."""
    a, b = torch.as_tensor(a), torch.as_tensor(b)
    for boxes in (a, b):
        if boxes.ndim != 2 or boxes.shape[1] != 5:
            raise ValueError(
                f"Boxes must be (N, 5): cx, cy, w, h, degrees. Got {tuple(boxes.shape)}."
            )
        if not (boxes.isfinite().all() and (boxes[:, 2:4] >= 0).all()):
            raise ValueError("Boxes must be finite, with no negative width or height.")
    rows = max(1, _CHUNK // max(1, len(b)))
    return torch.cat([iou(part[:, None], b) for part in a.split(rows)])
