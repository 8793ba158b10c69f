"""A whole scene with its labels, its detections or both."""

from collections import Counter
from collections.abc import Sequence

from aerodet.geometry.objects import Objects
from aerodet.scenes.raster import Pixels, Raster
from aerodet.visualization.drawing import WHITE, add_legend, draw_objects, palette

# Larger scenes are shrunk to this many pixels a side, which image viewers still open.
MAX_SIDE = 8192


def draw_scene(
    raster: Raster, labels: Objects | None, detections: Objects | None, classes: Sequence[str]
) -> Pixels:
    """Draw objects in class colours, with a legend. Beside detections, labels are white."""
    shrink = max(1, max(raster.width, raster.height) / MAX_SIDE)
    picture, colours, legend = raster.read(shrink=shrink), palette(classes), {}
    if labels is not None and detections is not None:
        under = labels.with_corners(labels.corners / shrink)
        picture = draw_objects(picture, under, dict.fromkeys(classes, WHITE))
        legend[f"labels ({len(labels)})"] = WHITE
    if (shown := labels if detections is None else detections) is not None:
        shown = shown.with_corners(shown.corners / shrink)
        picture = draw_objects(picture, shown, colours, captions=True)
        counts = Counter(shown.classes.tolist())
        legend |= {f"{name} ({counts[name]})": colours[name] for name in classes if counts[name]}
    return add_legend(picture, legend)
