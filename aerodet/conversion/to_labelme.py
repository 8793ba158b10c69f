"""Writing labelme's files, each beside its image. X-AnyLabeling opens them too.

An oriented box is a polygon, because each of the two refuses the other's rotated rectangle.
"""

import json
from typing import Any

from aerodet.conversion.dataset import Dataset, save_text
from aerodet.conversion.rectangles import Shape, shapes_of


def write(data: Dataset) -> None:
    for split, items in data.splits.items():
        for item in items:
            image = data.add_image(item, data.folder_of(split) / "images")
            document: dict[str, Any] = {
                "version": "5.0.1",
                "flags": {},
                "shapes": [_entry(shape, data) for shape in shapes_of(item.objects)],
                "imagePath": image.name,
                "imageData": None,
                "imageHeight": item.header.height,
                "imageWidth": item.header.width,
            }
            save_text(image.with_suffix(".json"), json.dumps(document))
    save_text(data.folder / "labels.txt", "".join(f"{name}\n" for name in data.classes))


def _entry(shape: Shape, data: Dataset) -> dict[str, Any]:
    xs, ys = zip(*shape.corners, strict=True)
    return {
        "label": shape.name,
        "points": shape.corners if data.oriented else [[min(xs), min(ys)], [max(xs), max(ys)]],
        "group_id": None,
        "shape_type": "polygon" if data.oriented else "rectangle",
        "flags": {},
        "difficult": shape.difficult,
    } | ({"score": shape.score} if data.predicted else {})
