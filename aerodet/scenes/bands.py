"""From a raster's bands to a model's channels.

The first three channels are always a picture: three bands as red, green and blue or, of one or two
bands, the first as grey. Each further band is an extra channel.
"""

import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from aerodet.errors import AerodetError
from aerodet.scenes.value_range import ValueRange

Ranges = tuple[float, ...]
"""The values that become 0 and 255: one pair for all bands, or a pair for each."""

EXTRA_MEAN, EXTRA_STD = 114.0, 57.5
"""The normalisation of an extra channel: about the average of ImageNet's three colours."""

# OpenCV's limit.
_MAX_BANDS = 512


def channel_count(bands: Sequence[int]) -> int:
    return 4 if len(bands) == 2 else max(3, len(bands))


def rgb(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the picture without any extra channels."""
    return np.ascontiguousarray(pixels[..., :3])


def listed(bands: Sequence[int]) -> str:
    return ",".join(map(str, bands))


def check_bands(bands: Sequence[int], ranges: Sequence[float]) -> None:
    """Check the values of INPUT.BANDS and INPUT.VALUE_RANGE."""
    if len(bands) > _MAX_BANDS:
        raise AerodetError(f"A model can take {_MAX_BANDS} bands at most, not {len(bands)}.")
    if len(ranges) % 2 or any(map(operator.ge, ranges[::2], ranges[1::2])):
        raise AerodetError(
            f"INPUT.VALUE_RANGE must be two rising values, or two for each band, not {ranges}."
        )
    if len(ranges) not in (0, 2, 2 * len(bands)):
        raise AerodetError(
            f"The model has value ranges (INPUT.VALUE_RANGE) for {len(ranges) // 2} bands, but "
            f"--bands (INPUT.BANDS) names {len(bands)}. Name one band for each range."
        )


def check_channels(bands: Sequence[int], channels: int | None) -> None:
    """Refuse bands that do not give a network's channels."""
    if channels not in (None, channel_count(bands)):
        wanted = {3: "1 or 3", 4: "2 or 4"}.get(channels or 0, channels)
        raise AerodetError(
            f"The model was trained on {wanted} bands, but --bands (INPUT.BANDS) names "
            f"{len(bands)}. Name as many as in training."
        )


def band_groups(
    types: Sequence[str], ranges: Ranges | None
) -> list[tuple[slice, ValueRange | None]]:
    """Return the runs of bands that are scaled together, each with its range if one is given.

    `types` has each band's number type. Red, green and blue stay together, which keeps their
    balance, unless their types or given ranges differ.
    """
    pairs: list[ValueRange | None] = [None] * len(types)
    if ranges:
        pairs = list(zip(ranges[::2], ranges[1::2], strict=True))
        pairs *= len(types) if len(pairs) == 1 else 1
    first = 3 if len(types) >= 3 and len(set(types[:3])) == len(set(pairs[:3])) == 1 else 1
    others = [(slice(n, n + 1), pairs[n]) for n in range(first, len(types))]
    return [(slice(0, first), pairs[0]), *others]


def joined(groups: Sequence[tuple[int, Ranges | None]]) -> Ranges | None:
    """Return the ranges of all bands, from each group's size and range. 8-bit data has None."""
    if len(groups) == 1 or not any(pair for _, pair in groups):
        return groups[0][1]
    return tuple(end for size, pair in groups for end in (pair or (0.0, 255.0)) * size)
