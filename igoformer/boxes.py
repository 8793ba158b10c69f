"""Moving oriented boxes and measuring how far apart they are. A box is (cx, cy, w, h, degrees)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from aerodet.geometry.box_iou import normalise_angles, wrap

_MAX_LOG_GROWTH = math.log(1000 / 16)
_SIZE_RANGE = (0.1, 1e5)
# Smooth-L1 is quadratic within about a pixel of a 1024 tile.
_BETA = 1e-3


def apply_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Move boxes in their own frames, by (..., 5) deltas.

    The deltas are the shifts along the width and the height in halves of those sides, the
    logarithms of the two sides' growth, and the rotation in radians.
    """
    cx, cy, w, h, degrees = boxes.unbind(-1)
    along, across, rotation = deltas[..., 0] * w / 2, deltas[..., 1] * h / 2, deltas[..., 4]
    cos, sin = torch.deg2rad(degrees).cos(), torch.deg2rad(degrees).sin()
    growth = deltas[..., 2:4].clamp(-_MAX_LOG_GROWTH, _MAX_LOG_GROWTH).exp()
    w, h = (boxes[..., 2:4] * growth).clamp(*_SIZE_RANGE).unbind(-1)
    cx, cy = cx + along * cos + across * sin, cy - along * sin + across * cos
    return torch.stack([cx, cy, w, h, wrap(degrees + torch.rad2deg(rotation))], -1)


def _equivalent_forms(boxes: Tensor, truth: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The truth's sides, and the angle error, as (w, h, θ) and as (h, w, θ + 90°)."""
    rotation = boxes[..., 4:] - truth[..., 4:]
    return [(truth[..., 2:4], wrap(rotation)), (truth[..., 2:4].flip(-1), wrap(rotation + 90))]


def tile_distance(boxes: Tensor, truth: Tensor, tile: int) -> Tensor:
    """The paper's Smooth-L1, on lengths / `tile` and angles / 180°, to the truth's nearer form."""

    def smooth_l1(error: Tensor) -> Tensor:
        return F.smooth_l1_loss(error, torch.zeros_like(error), reduction="none", beta=_BETA).sum(
            -1
        )

    shapes = [
        smooth_l1((boxes[..., 2:4] - sides) / tile) + smooth_l1(rotation / 180)
        for sides, rotation in _equivalent_forms(boxes, truth)
    ]
    return smooth_l1((boxes[..., :2] - truth[..., :2]) / tile) + torch.minimum(*shapes)


def relative_distance(boxes: Tensor, truth: Tensor) -> Tensor:
    """L1 on the centre in object sizes, the log sides and radians, to the truth's nearer form."""
    size = (truth[..., 2] * truth[..., 3]).sqrt()
    shapes = [
        (boxes[..., 2:4] / sides).log().abs().sum(-1) + torch.deg2rad(rotation[..., 0]).abs()
        for sides, rotation in _equivalent_forms(boxes, truth)
    ]
    return (boxes[..., :2] - truth[..., :2]).abs().sum(-1) / size + torch.minimum(*shapes)


def jitter(boxes: Tensor, draws: Tensor) -> Tensor:
    """Move boxes by up to a quarter of each side, scale the sides by e^±0.4 and rotate by ±35°.

    `draws` are uniform random numbers from 0 to 1, in the shape of `boxes`.
    """
    shift, growth, rotation = (2 * draws - 1).split([2, 2, 1], -1)
    deltas = torch.cat([0.5 * shift, 0.4 * growth, math.radians(35) * rotation], -1)
    # Real queries start at angle 0, so normalise the labels' angles to ±45°.
    return apply_deltas(normalise_angles(boxes), deltas)
