"""A whole scene with its labels, its detections, or the errors of one against the other."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from PIL import Image

from aerodet.evaluation.diagnosis import Verdicts
from aerodet.evaluation.matching import Matcher
from aerodet.evaluation.protocols import PROTOCOLS, Protocol
from aerodet.geometry.boxes import upright_corners
from aerodet.geometry.objects import Objects
from aerodet.geometry.regions import centred_in
from aerodet.scenes.bands import rgb
from aerodet.scenes.raster import ArrayRaster, Pixels, Raster
from aerodet.scenes.tiles import Window
from aerodet.visualization.drawing import (
    STRIP,
    Colour,
    add_legend,
    add_title,
    draw_objects,
    palette,
)

# Larger pictures are shrunk to this many pixels a side, which image viewers still open.
MAX_SIDE = 8192

HIT: Colour = (0, 235, 170)
MISS: Colour = (255, 225, 0)
FALSE_POSITIVE: Colour = (255, 50, 80)
IGNORED: Colour = (170, 170, 170)

_GAP = 8


class Panel(NamedTuple):
    """One view of a scene.

    Attributes:
        upright: the detections are scored as horizontal boxes.
        area: in pixels. What is centred outside it is drawn in grey, and not scored.
    """

    labels: Objects | None
    detections: Objects | None
    title: str = ""
    upright: bool = False
    area: shapely.Geometry | None = None


def draw_scene(
    raster: Raster | ArrayRaster,
    labels: Objects | None,
    detections: Objects | None,
    classes: Sequence[str],
) -> Pixels:
    """Draw labels or detections in class colours, or both as hits, misses and false positives."""
    return draw_panels(raster, [Panel(labels, detections)], classes)


def draw_panels(
    raster: Raster | ArrayRaster,
    panels: Sequence[Panel],
    classes: Sequence[str],
    protocol: Protocol = PROTOCOLS["default"],
    iou: float = 0.5,
    *,
    scores: bool = False,
    max_side: int = MAX_SIDE,
) -> Pixels:
    """Draw the scene once for each panel, with a legend of counts. Several get their titles.

    With `scores`, every detection gets its confidence beside it.
    """
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = -(-len(panels) // columns)
    shrink = max(1, max(columns * raster.width, rows * raster.height) / max_side)
    plain, pictures = rgb(raster.read(Window(0, 0, raster.width, raster.height), shrink)), []
    for panel in panels:
        picture = plain
        legend: dict[str, Colour] = {}
        for name, objects, colour in _layers(panel, classes, protocol, iou):
            shown = objects.with_corners(objects.corners / shrink)
            if colour is None:
                colours, counts = palette(classes), Counter(shown.classes.tolist())
                legend |= {f"{c} ({counts[c]})": colours[c] for c in classes if counts[c]}
            else:
                colours = dict.fromkeys(classes, colour)
                legend[f"{name} ({len(shown)})"] = colour
            captions = colour not in (HIT, IGNORED)
            scored = scores and panel.detections is not None and colour not in (MISS, IGNORED)
            picture = draw_objects(picture, shown, colours, captions=captions, scores=scored)
        picture = add_legend(picture, legend)
        pictures.append(add_title(picture, panel.title) if len(panels) > 1 else picture)
    return _side_by_side(pictures, rows, columns) if len(panels) > 1 else pictures[0]


def _layers(
    panel: Panel, classes: Sequence[str], protocol: Protocol, iou: float
) -> list[tuple[str, Objects, Colour | None]]:
    """Return what to draw, in order, each with its name and colour; None for class colours."""
    labels, detections, _, upright, area = panel
    if area is not None:
        parts = [part for part in (labels, detections) if part is not None]
        outside = Objects.concatenate(part[~centred_in(part.corners, area)] for part in parts)
        labels, detections = (p and p[centred_in(p.corners, area)] for p in (labels, detections))
        inside = _layers(Panel(labels, detections, "", upright), classes, protocol, iou)
        return [("outside the area", outside, IGNORED), *inside] if len(outside) else inside
    if labels is None or detections is None:
        return [("", part, None) for part in (labels, detections) if part is not None]
    matcher = Matcher([labels], [detections], classes, protocol, upright)
    hits, false_positives, misses = Verdicts.of(matcher, matcher.match(iou))
    truth, detected = (
        part.with_corners(upright_corners(part.corners)) if upright else part
        for part in (matcher.truth, matcher.detections)
    )
    layers: list[tuple[str, Objects, Colour | None]] = [
        ("hits", detected[hits], HIT),
        ("misses", truth[misses], MISS),
        ("false positives", detected[false_positives], FALSE_POSITIVE),
    ]
    ignored = truth[np.logical_not(matcher.wanted())]
    return [("ignored labels", ignored, IGNORED), *layers] if len(ignored) else layers


def _side_by_side(pictures: Sequence[Pixels], rows: int, columns: int) -> Pixels:
    width, height = pictures[0].shape[1] + _GAP, max(map(len, pictures)) + _GAP
    sheet = Image.new("RGB", (columns * width - _GAP, rows * height - _GAP), STRIP)
    for number, picture in enumerate(pictures):
        row, column = divmod(number, columns)
        sheet.paste(Image.fromarray(picture), (column * width, row * height))
    return np.array(sheet)
