"""From the detections in tiles and patches to those of whole scenes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from aerodet.errors import AerodetError
from aerodet.formats.detection_set import Detections
from aerodet.formats.patches import Patch
from aerodet.geometry.objects import Objects
from aerodet.scenes.merge import merge_tiles
from aerodet.scenes.tiles import Window


def merge_scenes(
    tiles: Iterable[tuple[str, Window, Objects]],
    patches: Mapping[str, Patch] | None,
    strategy: str,
    nms_iou: float,
    upright: bool,
) -> dict[str, Objects]:
    """Merge detections, each set in a window of an image, by scene.

    With `patches`, the images are those patches; without, each is a whole scene.
    """
    tiles_of = defaultdict(list)
    for image, window, detections in tiles:
        if patches is not None:
            if image not in patches:
                raise AerodetError(f"'{image}' is not one of the manifest's patches.")
            image, x, y, zoom, _ = patches[image]
            window = Window(window.x0 + x, window.y0 + y, window.x1 + x, window.y1 + y)
            if zoom != 1:
                corners = (detections.corners + window[:2]) / zoom
                window = Window(*(round(edge / zoom) for edge in window))
                detections = detections.with_corners(corners - window[:2])
        tiles_of[image].append((window, detections))
    return {
        scene: merge_tiles(parts, strategy, nms_iou, upright=upright)
        for scene, parts in tiles_of.items()
    }


def merge_patches(
    detections: Detections, patches: Mapping[str, Patch], nms_iou: float = 0.1
) -> dict[str, Objects]:
    """Merge any detector's results on patches by DOTA's rule: NMS per scene and class."""
    corner = Window(0, 0, 0, 0)  # NMS needs only where a patch starts
    tiles = ((image, corner, objects) for image, objects in detections.images.items())
    return merge_scenes(tiles, patches, "nms", nms_iou, detections.upright)
