"""Drawing objects on images of any size."""

import colorsys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from aerodet.files import replacing
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import areas
from aerodet.scenes.raster import Pixels

Colour = tuple[int, int, int]

WHITE: Colour = (255, 255, 255)

_SUBPIXEL_BITS = 4
_TEXT_SIZE = 12
# Text beside smaller or more numerous objects would hide them; the legend names their colours.
_CAPTION_MIN_AREA, _MAX_CAPTIONS = 32**2, 40


def palette(classes: Sequence[str]) -> dict[str, Colour]:
    """Give each class a bright colour, with neighbours in the list far apart in hue."""
    colours = {}
    for number, name in enumerate(classes):
        rgb = colorsys.hsv_to_rgb((0.13 + 0.382 * number) % 1, (0.95, 0.55)[number // 8 % 2], 1)
        red, green, blue = (round(255 * value) for value in rgb)
        colours[name] = red, green, blue
    return colours


@cache
def _font() -> ImageFont.FreeTypeFont:
    path = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"
    return ImageFont.truetype(path, _TEXT_SIZE)


def draw_objects(
    image: Pixels,
    objects: Objects,
    colours: dict[str, Colour],
    *,
    thickness: int | None = None,
    captions: bool = False,
) -> Pixels:
    """Return a copy of `image` with outlines and, if asked, the larger objects' class and score."""
    canvas = np.array(image, order="C")
    thickness = thickness or 1 + (max(image.shape[:2]) > 1500)
    # OpenCV puts whole coordinates at pixel centres; ours are at pixel corners.
    points = ((objects.corners - 0.5).clip(-1e6, 1e6) * 2**_SUBPIXEL_BITS).round().astype(np.int32)
    for name in np.unique(objects.classes):
        outlines = list(points[objects.classes == name])
        cv2.polylines(canvas, outlines, True, colours[name], thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
    large = objects[areas(objects.corners) >= _CAPTION_MIN_AREA]
    if not captions or not 0 < len(large) <= _MAX_CAPTIONS:
        return canvas
    picture = Image.fromarray(canvas)
    pen = ImageDraw.Draw(picture)
    for corners, name, score in zip(large.corners, large.classes, large.scores, strict=True):
        x, y = corners[corners[:, 1].argmin()].tolist()
        text, place = name if score == 1 else f"{name} {score:.2f}", (x, max(y - 1, _TEXT_SIZE))
        pen.text(place, text, colours[name], _font(), "md", stroke_width=1, stroke_fill="black")
    return np.array(picture)


def add_legend(image: Pixels, entries: dict[str, Colour]) -> Pixels:
    """Return `image` with a strip below it that shows each text beside its colour."""
    if not entries:
        return image
    line, x, y, places = _TEXT_SIZE + 6, 6.0, 3, []
    for text in entries:
        length = line + _font().getlength(text) + 10
        if places and x + length > image.shape[1]:
            x, y = 6, y + line
        places.append((x, y))
        x += length
    strip = Image.new("RGB", (image.shape[1], y + line + 2), (24, 24, 24))
    pen = ImageDraw.Draw(strip)
    for (x, y), (text, colour) in zip(places, entries.items(), strict=True):
        pen.rectangle((x, y + 3, x + 10, y + 13), colour)
        pen.text((x + 15, y + 1), text, WHITE, _font())
    return np.vstack([image, np.array(strip)])


def save_picture(path: Path, image: Pixels) -> None:
    with replacing(path) as partial:
        Image.fromarray(image).save(partial, compress_level=1)
