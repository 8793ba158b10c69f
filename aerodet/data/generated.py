"""Generated aerial-looking scenes with exact labels, for the demo and the tests."""

from pathlib import Path

import cv2
import numpy as np

from aerodet.formats import dota
from aerodet.geometry.boxes import Floats, box_axes, boxes_to_corners
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import overlapping_pairs
from aerodet.scenes.raster import Pixels

Part = tuple[list[tuple[float, float]], float]
"""An outline within the unit box, and how bright it is beside the object's colour."""


def _slab(start: float, end: float, half_width: float = 0.5) -> list[tuple[float, float]]:
    return [(start, -half_width), (end, -half_width), (end, half_width), (start, half_width)]


_HULL = [(-0.5, -0.5), (0.25, -0.5), (0.5, 0.0), (0.25, 0.5), (-0.5, 0.5)]
# Per class: the range of lengths in pixels, the range of length over width, and the parts.
_CLASSES: dict[str, tuple[tuple[int, int], tuple[float, float], list[Part]]] = {
    "boat": ((30, 60), (3.5, 5), [(_HULL, 1), (_slab(-0.35, 0.05, 0.25), 0.4)]),
    "truck": ((26, 46), (3.5, 4.5), [(_slab(-0.5, 0.5), 1), (_slab(0.24, 0.32), 0.25)]),
    "wagon": (
        (36, 62),
        (4.5, 6),
        [(_slab(-0.5, 0.5), 1), *((_slab(x, x + 0.08), 0.5) for x in (-0.34, -0.14, 0.06, 0.26))],
    ),
}
_GROUND = np.array([(74, 98, 58), (104, 112, 70), (128, 114, 84), (88, 84, 66), (48, 78, 96)])
_SUBPIXEL_BITS = 4


def generate_scene(
    rng: np.random.Generator, width: int, height: int, count: int
) -> tuple[Pixels, Objects]:
    """Paint fields, water, roads and trees, then up to `count` long objects that do not touch."""
    image = _landscape(rng, width, height)
    taken, names = np.zeros((0, 4, 2)), []
    boxes: list[Floats] = []
    for _ in range(3 * count):
        name = str(rng.choice(list(_CLASSES)))
        lengths, ratios, parts = _CLASSES[name]
        length = rng.uniform(*lengths)
        centre = rng.uniform(length / 2, np.array([width, height]) - length / 2)
        box = np.array([*centre, length, length / rng.uniform(*ratios), rng.uniform(-180, 180)])
        room = boxes_to_corners(np.add(box, [0, 0, 4, 4, 0]))
        if len(boxes) < count and not len(overlapping_pairs(room, taken)[0]):
            taken = np.concatenate([taken, room])
            boxes.append(box)
            names.append(name)
            _paint(image, box, parts, rng.uniform(150, 250) * rng.uniform(0.7, 1, 3))
    noisy = cv2.GaussianBlur(image, (3, 3), 0.5) + rng.normal(0, 4, image.shape)
    # A boat's bow and a truck's cab lie at the second side. A wagon's two ends are alike.
    front_first = np.roll(boxes_to_corners(boxes), -1, 1)
    return noisy.clip(0, 255).astype(np.uint8), Objects.from_corners(front_first, names)


def write_scenes(folder: Path, scenes: int, seed: int, size: int = 352, count: int = 24) -> None:
    """Write a split in DOTA's layout."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for number in range(scenes):
        image, objects = generate_scene(np.random.default_rng([seed, number]), size, size, count)
        name = f"scene{number:03d}"
        # Uncompressed, so that training can read one tile without decoding the rest.
        _, data = cv2.imencode(".tif", image[..., ::-1], [cv2.IMWRITE_TIFF_COMPRESSION, 1])
        (folder / "images" / f"{name}.tif").write_bytes(data.tobytes())
        dota.write_labels(folder / "labelTxt" / f"{name}.txt", objects)


def _landscape(rng: np.random.Generator, width: int, height: int) -> Pixels:
    image = np.full((height, width, 3), _GROUND[0], np.uint8)
    size, plots = np.array([width, height]), 4 + width * height // 8000
    for _ in range(plots):
        field = [*rng.uniform(0, size), *rng.uniform(70, 220, 2), rng.uniform(0, 90)]
        _fill(image, boxes_to_corners(field)[0], rng.choice(_GROUND) + rng.normal(0, 6, 3))
    for _ in range(plots // 8):
        road = [*rng.uniform(0, size), 3 * size.max(), rng.uniform(10, 18), rng.uniform(0, 180)]
        _fill(image, boxes_to_corners(road)[0], np.full(3, rng.uniform(80, 120)))
    for _ in range(2 * plots):
        tree = rng.integers(size).tolist()
        cv2.circle(image, tree, int(rng.integers(3, 8)), (38, 66, 36), -1, cv2.LINE_AA)
    for _ in range(plots // 4):
        roof = [*rng.uniform(0, size), *rng.uniform(14, 22, 2), rng.uniform(0, 90)]
        parts: list[Part] = [(_slab(-0.5, 0.5), 1), (_slab(0, 0.5), 0.8)]
        _paint(image, np.array(roof), parts, np.array([176, 112, 92]))
    texture = cv2.resize(rng.normal(0, 5, (height // 6 + 2, width // 6 + 2)), (width, height))
    return (image + texture[..., None]).clip(0, 255).astype(np.uint8)


def _paint(image: Pixels, box: Floats, parts: list[Part], colour: Floats) -> None:
    axes = box_axes(box[4:])[0]
    outlines = [box[:2] + (np.array(outline) * box[2:4]) @ axes for outline, _ in parts]
    _fill(image, outlines[0] + 1.5, np.full(3, 34))  # the shadow
    for outline, (_, brightness) in zip(outlines, parts, strict=True):
        _fill(image, outline, colour * brightness)


def _fill(image: Pixels, outline: Floats, colour: Floats) -> None:
    points = ((outline - 0.5) * 2**_SUBPIXEL_BITS).round().astype(np.int32)
    cv2.fillPoly(image, [points], colour.tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)
