"""Making a pretrained MobileNet cheaper when it is loaded: fewer blocks, and a narrower stem."""

from typing import Any

import torch
import torch.nn.functional as F
from scipy.linalg import qr
from timm.models import EfficientNetFeatures, MobileNetV3Features
from torch import Tensor, nn

from aerodet.errors import AerodetError

_PROBE_SIZE = 128


def keep_blocks(net: Any, count: int) -> int:
    """Drop all but the first blocks. Return the channels that the network then ends with."""
    if not isinstance(net, MobileNetV3Features | EfficientNetFeatures):
        raise AerodetError(
            "MODEL.TIMM.NUM_BLOCKS is for MobileNets and EfficientNets. Set it to 0."
        )
    stages: Any = net.blocks
    minimum = 1 + sum(map(len, stages[: net.feature_info.get("stage")[-2]]))
    if count < minimum:
        raise AerodetError(f"MODEL.TIMM.NUM_BLOCKS must be at least {minimum}, to reach stride 32.")
    for stage in stages:
        del stage[count:]
        count -= len(stage)
    with torch.no_grad():
        channels = net.eval()(torch.zeros(1, 3, 32, 32))[-1].shape[1]
    net.train()
    return channels


@torch.no_grad()
def prune_stem(net: Any, count: int) -> None:
    """Keep `count` of the stem's channels, and refit the next convolution to do without the rest.

    A pivoted QR decomposition picks the channels that best explain all of them. Least squares
    then gives each channel as a linear combination of the kept ones, which goes into the next
    layer's weights.
    """
    after: Any = dict(net.named_modules()).get("blocks.0.0")
    if not hasattr(after, "conv") or after.has_skip:
        raise AerodetError("MODEL.TIMM.STEM_CHANNELS is for MobileNetV4-Conv-S. Set it to 0.")
    stem, norm = net.conv_stem, net.bn1
    if not 0 < count <= stem.out_channels:
        raise AerodetError(f"MODEL.TIMM.STEM_CHANNELS must be from 0 to {stem.out_channels}.")
    values = net.act1(norm.eval()(stem(_probe_images()))).movedim(1, -1).flatten(0, 2).double()
    norm.train()
    gain = after.bn1.weight * (after.bn1.running_var + after.bn1.eps).rsqrt()
    influence = (after.conv.weight * gain[:, None, None, None]).square().sum((0, 2, 3)).sqrt()
    order = qr((values * influence).numpy(), mode="r", pivoting=True)[1]
    kept = torch.from_numpy(order[:count]).long().sort().values
    # No intercept: it would be wrong where the next convolution reads its padding.
    mix = torch.linalg.lstsq(values[:, kept], values, driver="gelsd").solution

    after.conv.weight = nn.Parameter(torch.einsum("oihw,ki->okhw", after.conv.weight, mix.float()))
    for layer, name in (stem, "weight"), (norm, "weight"), (norm, "bias"):
        setattr(layer, name, nn.Parameter(getattr(layer, name)[kept]))
    norm.running_mean, norm.running_var = norm.running_mean[kept], norm.running_var[kept]
    stem.out_channels = norm.num_features = after.conv.in_channels = count


def _probe_images() -> Tensor:
    """Return noise like normalised photographs: every scale has detail, and most of it is grey."""
    generator, images = torch.Generator().manual_seed(0), torch.zeros(8, 3, 1, 1)
    for side in (2**power for power in range(_PROBE_SIZE.bit_length())):
        noise = torch.randn(8, 4, side, side, generator=generator)
        detail = noise[:, :1] + noise[:, 1:] * 0.3 / side**0.25
        images = F.interpolate(images, side, mode="bilinear") + 0.3 / side**0.15 * detail
    return images
