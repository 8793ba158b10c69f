"""Where the labels of a raster are complete, when the user does not say.

Training starts on the area around the labels. Part of the way in, the model predicts on the rest.
If it detects many objects there, they are unlabelled and the rest stays unused. If it detects few,
the raster is fully labelled and the rest is added to the data as background.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely

from aerodet.formats.records import LabelledImage
from aerodet.geometry.objects import Objects
from aerodet.planning.blocks import outline
from aerodet.scenes.tiles import Window

# Gaps up to twice this many object lengths, or typical spacings, wide are taken as inspected.
_CLOSING = 3
# If less than this share of a raster is outside, the labels cover it.
_NEGLIGIBLE = 0.1
_MAX_WINDOWS, _MAX_DRAWS = 200, 5000
# Unlabelled objects may be this share of the labels before the rest counts as unlabelled. The
# confident ones are left out even then.
_TOLERATED = 0.3
# A detection is confident if it reaches the confidence that this share of the held-out hits reach.
CLEAR_SHARE = 0.8


def around_labels(image: LabelledImage) -> LabelledImage:
    """Limit an image to the area around and between its labels, unless that is nearly all."""
    objects, whole = image.objects, outline(image)
    if not len(objects):
        return image
    centres = shapely.points(objects.corners.mean(1))
    _, gaps = shapely.STRtree(centres).query_nearest(centres, exclusive=True, return_distance=True)
    length = float(np.median(objects.boxes[:, 2]))
    spacing = float(np.median(gaps)) if len(gaps) else length
    # The next object beyond the last label is probably at least half a spacing away.
    radius, margin = _CLOSING * max(length, spacing), max(length / 8, (spacing - length) / 2)
    grown = shapely.union_all(
        shapely.buffer(shapely.polygons(objects.corners), radius, quad_segs=2)
    )
    # A labeller stops at the raster's edge too, so a gap between the labels and the edge is closed.
    beyond = whole.buffer(2 * radius, join_style="mitre").difference(
        whole.buffer(-length, join_style="mitre")
    )
    closed = grown.union(beyond).buffer(-radius, quad_segs=4).intersection(grown)
    shapes = [closed, *shapely.polygons(objects.corners)]
    area = shapely.union_all(shapes).buffer(margin, quad_segs=2).simplify(1).intersection(whole)
    return image if area.area > (1 - _NEGLIGIBLE) * whole.area else replace(image, area=area)


def windows_outside(images: Sequence[LabelledImage], side: int) -> list[tuple[int, Window]]:
    """Return a sample of the windows outside the images' areas, each with its image's number."""
    frames = [outline(replace(image, area=None)).bounds[2:] for image in images]
    grids = np.ceil(np.divide(frames, side)).astype(int)
    ends, windows = grids.prod(1).cumsum(), []
    for cell in np.random.default_rng(0).choice(ends[-1], min(ends[-1], _MAX_DRAWS), replace=False):
        number = int(np.searchsorted(ends, cell, "right"))
        row, column = divmod(ends[number] - 1 - cell, grids[number, 0])
        end = np.minimum(side * np.array([column + 1, row + 1]), frames[number])
        window = Window(*map(int, (*np.maximum(end - side, 0), *end)))
        if not shapely.covers(images[number].area, shapely.box(*window)):
            windows.append((number, window))
        if len(windows) == _MAX_WINDOWS:
            break
    return sorted(windows)


def is_unlabelled(confident: int, labels: int) -> bool:
    """Whether the `confident` detections outside the labelled area show unlabelled objects."""
    return confident / CLEAR_SHARE > _TOLERATED * labels


def background(window: Window, labelled: shapely.Geometry, confident: Objects) -> shapely.Geometry:
    """Return the part of a window that is outside the labelled area and free of detections."""
    avoided = shapely.buffer(
        shapely.polygons(confident.corners), confident.boxes[:, 3] / 2, quad_segs=1
    )
    return shapely.box(*window).difference(shapely.union_all([labelled, *avoided]))
