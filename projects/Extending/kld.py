"""A box loss and matching cost of your own. Importing this file registers it.

A box is taken as a Gaussian, and two are compared by their Kullback-Leibler divergence (KLD), after
Yang et al., NeurIPS 2021. It does not depend on which of a box's sides is called its width.
"""

import torch
from detectron2.config import CfgNode
from torch import Tensor

from aerodet.modeling.losses import BoxMeasure
from aerodet.registry import BOX_DISTANCE_REGISTRY


def divergence(boxes: Tensor, truth: Tensor) -> Tensor:
    """KL(box || truth) of (cx, cy, w, h, degrees) boxes, with σ equal to half of each side."""
    angle, rotation = torch.deg2rad(truth[..., 4]), torch.deg2rad(boxes[..., 4] - truth[..., 4])
    dx, dy = (boxes[..., :2] - truth[..., :2]).unbind(-1)
    # In the truth's own frame, its covariance is diagonal.
    along, across = dx * angle.cos() - dy * angle.sin(), dx * angle.sin() + dy * angle.cos()
    a, b = (boxes[..., 2:4] / 2).square().unbind(-1)
    true_a, true_b = (truth[..., 2:4] / 2).square().unbind(-1)
    cos, sin = rotation.cos().square(), rotation.sin().square()
    spread = (a * cos + b * sin + along**2) / true_a + (a * sin + b * cos + across**2) / true_b
    return (spread + (true_a * true_b / (a * b)).log()) / 2 - 1


@BOX_DISTANCE_REGISTRY.register()
def kld(cfg: CfgNode) -> BoxMeasure:
    """The logarithm keeps a distant box from dominating the loss."""
    return lambda boxes, truth: divergence(boxes, truth).clamp(min=0).log1p()
