"""Drawing objects on images of any size."""

import colorsys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from aerodet.geometry.boxes import Floats
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import areas
from aerodet.outputs import writing
from aerodet.scenes.raster import Pixels

Colour = tuple[int, int, int]

WHITE: Colour = (255, 255, 255)
STRIP: Colour = (24, 24, 24)

_SUBPIXEL_BITS = 4
_TEXT_SIZE, _MAX_ARROWHEAD = 12, 14
# Text beside smaller or more numerous objects would hide them; the legend names their colours.
_CAPTION_MIN_AREA, _MAX_CAPTIONS = 32**2, 40


def palette(classes: Sequence[str]) -> dict[str, Colour]:
    """Give each class a bright colour, with neighbours in the list far apart in hue.

    The hues run from green through blue to orange, since yellow marks misses.
    """
    colours = {}
    for number, name in enumerate(classes):
        hue = 0.28 + 0.78 * ((0.75 + 0.618 * number) % 1)
        rgb = colorsys.hsv_to_rgb(hue % 1, (0.95, 0.55)[number // 8 % 2], 1)
        red, green, blue = (round(255 * value) for value in rgb)
        colours[name] = red, green, blue
    return colours


@cache
def _font(size: int = _TEXT_SIZE) -> ImageFont.FreeTypeFont:
    path = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"
    return ImageFont.truetype(path, size)


def draw_objects(
    image: Pixels,
    objects: Objects,
    colours: dict[str, Colour],
    *,
    thickness: int | None = None,
    captions: bool = False,
    scores: bool = False,
) -> Pixels:
    """Return a copy of `image` with outlines, and an arrowhead in each box that has a front.

    `captions` adds the larger objects' class and score. `scores` adds every object's score instead.
    """
    canvas = np.array(image, order="C")
    thickness = thickness or 1 + (max(image.shape[:2]) > 1500)
    for name in np.unique(objects.classes):
        of_class, colour = objects[objects.classes == name], colours[name]
        outlines = _fixed_point(of_class.corners)
        cv2.polylines(canvas, outlines, True, colour, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
        for arrowhead in _fixed_point(_arrowheads(of_class.corners[of_class.has_front])):
            cv2.fillConvexPoly(canvas, arrowhead, colour, cv2.LINE_AA, _SUBPIXEL_BITS)
    large = objects if scores else objects[areas(objects.corners) >= _CAPTION_MIN_AREA]
    if not (scores or (captions and 0 < len(large) <= _MAX_CAPTIONS)):
        return canvas
    picture = Image.fromarray(canvas)
    pen = ImageDraw.Draw(picture)
    for corners, name, score in zip(large.corners, large.classes, large.scores, strict=True):
        x, y = corners[corners[:, 1].argmin()].clip(-1e6, 1e6).tolist()
        text = f"{score:.2f}" if scores else name if score == 1 else f"{name} {score:.2f}"
        position = x, max(y - 1, _TEXT_SIZE)
        pen.text(position, text, colours[name], _font(), "md", stroke_width=1, stroke_fill="black")
    return np.array(picture)


def _fixed_point(points: Floats) -> list[NDArray[np.int32]]:
    """OpenCV puts whole coordinates at pixel centres; ours are at pixel corners."""
    return list(((points - 0.5).clip(-1e6, 1e6) * 2**_SUBPIXEL_BITS).round().astype(np.int32))


def _arrowheads(corners: Floats) -> Floats:
    """Return (N, 3, 2) triangles inside boxes, with their tips at the middle of the first side."""
    tips, across = corners[:, :2].mean(1), corners[:, 1] - corners[:, 0]
    back = corners[:, 2:].mean(1) - tips
    width, length = (np.linalg.norm(v, axis=1, keepdims=True).clip(1e-9) for v in (across, back))
    size = np.minimum(0.6 * np.minimum(width, length), _MAX_ARROWHEAD)
    bases, half = tips + size * back / length, size * across / width / 2
    return np.stack([tips, bases - half, bases + half], 1)


def add_legend(image: Pixels, entries: dict[str, Colour]) -> Pixels:
    """Return `image` with a strip below it that shows each text beside its colour."""
    if not entries:
        return image
    size = _strip_text_size(image)
    line, x, y = size + size // 2, 6.0, 3
    positions: list[tuple[float, int]] = []
    for text in entries:
        length = line + _font(size).getlength(text) + size - 2
        if positions and x + length > image.shape[1]:
            x, y = 6, y + line
        positions.append((x, y))
        x += length
    strip = Image.new("RGB", (image.shape[1], y + line + 2), STRIP)
    pen = ImageDraw.Draw(strip)
    for (x, y), (text, colour) in zip(positions, entries.items(), strict=True):
        pen.rectangle((x, y + 3, x + size - 2, y + size + 1), colour)
        pen.text((x + size + 3, y + 1), text, WHITE, _font(size))
    return np.vstack([image, np.array(strip)])


def add_title(image: Pixels, title: str) -> Pixels:
    """Return `image` below a strip with `title`, or with as much of its end as fits."""
    size, width = _strip_text_size(image) * 5 // 4, image.shape[1]
    while len(title) > 1 and _font(size).getlength(title) > width - 12:
        title = "…" + title[2:]
    strip = Image.new("RGB", (width, 2 * size), STRIP)
    ImageDraw.Draw(strip).text((6, size), title, WHITE, _font(size), "lm")
    return np.vstack([np.array(strip), image])


def _strip_text_size(image: Pixels) -> int:
    """Text grows with the picture, so that it can be read when the whole is in view."""
    return max(_TEXT_SIZE, image.shape[1] // 60)


def save_picture(path: Path, image: Pixels, *, overwrite: bool = False) -> None:
    with writing(path, overwrite=overwrite) as partial:
        Image.fromarray(image).save(partial, compress_level=1, quality=92)
