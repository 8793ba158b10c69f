"""Which side of a box is its object's front. Not in the paper.

Shapes: B images, N boxes, C channels, T RoI positions. The convention for fronts is that of
`aerodet.geometry.fronts`.
"""

import torch
from torch import Tensor, nn

from aerodet.geometry.box_iou import wrap
from aerodet.modeling.layers import ExactLinear, LayerNorm, mlp
from aerodet.ops.pyramid import Pyramid
from aerodet.ops.roi_align import roi_align_gather, roi_align_plain
from igoformer.boxes import apply_deltas

LABELS_PER_IMAGE = 64
"""The head learns from this many jittered labels of each image, repeated or left out to fit."""

_ROI_SIZE, _WIDTH, _HIDDEN = 7, 32, 128
# A RoI is this many times as long and wide as its box, so that the object's ends lie well inside.
_CONTEXT = 1.25
# Training jitters labels by about a detection's error: in `apply_deltas`'s units, and in degrees.
_MAX_DELTA, _MAX_DEGREES = 0.2, 10


class HeadingHead(nn.Module):
    """Scores the four sides of finished boxes, so it takes no part in finding or placing them.

    One network scores each side, on the RoI features rotated so that the side is on top. What it
    learns from an object that faces one way thus holds for the other three.
    """

    rotated_order: Tensor

    def __init__(self, channels: int, fast_path: bool = True) -> None:
        super().__init__()
        self.pool = roi_align_gather if fast_path else roi_align_plain
        self.reduce = nn.Sequential(nn.Linear(channels, _WIDTH), LayerNorm(_WIDTH), nn.ReLU())
        self.score = nn.Sequential(
            *mlp(_ROI_SIZE**2 * _WIDTH, _HIDDEN), nn.ReLU(), ExactLinear(_HIDDEN, 1, bias=False)
        )
        grid = torch.arange(_ROI_SIZE**2).view(_ROI_SIZE, _ROI_SIZE)
        rotated_order = torch.cat([grid.rot90(-count).flatten() for count in range(4)])
        self.register_buffer("rotated_order", rotated_order, persistent=False)

    def forward(self, pyramid: Pyramid, boxes: Tensor) -> Tensor:
        """Return (B, N, 4) logits: that the front is on top after 0 to 3 more right angles."""
        around = torch.cat([boxes[..., :2], boxes[..., 2:4] * _CONTEXT, boxes[..., 4:]], -1)
        rois = self.reduce(self.pool(pyramid, around, _ROI_SIZE))
        views = rois.index_select(2, self.rotated_order).unflatten(2, (4, -1))
        return self.score(views.flatten(3))[..., 0]

    def facing_front(self, pyramid: Pyramid, boxes: Tensor) -> Tensor:
        """Return the same (B, N, 5) rectangles, with angles within ±180° that give the front."""
        right_angles = self(pyramid, boxes).argmax(-1, keepdim=True)
        sides = torch.where(right_angles % 2 == 1, boxes[..., 2:4].flip(-1), boxes[..., 2:4])
        return torch.cat([boxes[..., :2], sides, wrap(boxes[..., 4:] + 90 * right_angles, 360)], -1)


def as_if_detected(labels: Tensor, draws: Tensor) -> Tensor:
    """Jitter (..., 5) labels by uniform `draws` of their shape. The front stays on top."""
    noise = 2 * draws - 1
    moved = apply_deltas(labels, _MAX_DELTA * noise)[..., :4]
    return torch.cat([moved, labels[..., 4:] + _MAX_DEGREES * noise[..., 4:]], -1)
