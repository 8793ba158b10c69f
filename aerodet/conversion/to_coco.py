"""Writing COCO's layout: `annotations/instances_SPLIT.json` and `images/SPLIT/`.

An oriented box is a `segmentation` of four corners, and its `bbox` is their envelope.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from aerodet.conversion.dataset import Dataset, save_text
from aerodet.geometry.boxes import envelopes
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import areas


def write(data: Dataset) -> None:
    numbers = {name: number for number, name in enumerate(data.classes, 1)}
    for split, items in data.splits.items():
        subset = "default" if split == "all" else split  # as CVAT calls it
        folder, images = data.folder / "images" / subset, []
        annotations: list[dict[str, Any]] = []
        for number, item in enumerate(items, 1):
            name = data.add_image(item, folder).relative_to(folder).as_posix()
            width, height = item.size
            images.append({"id": number, "file_name": name, "width": width, "height": height})
            annotations += ({"image_id": number} | a for a in _entries(item.objects, numbers, data))
        document = {
            "info": {"description": "Written by aerodet"},
            "licenses": [],
            "categories": [{"id": n, "name": c, "supercategory": ""} for c, n in numbers.items()],
            "images": images,
            "annotations": [{"id": number} | entry for number, entry in enumerate(annotations, 1)],
        }
        # Only ASCII, since pycocotools reads a file in the system's encoding.
        save_text(data.folder / "annotations" / f"instances_{subset}.json", json.dumps(document))


def _entries(
    objects: Objects, numbers: Mapping[str, int], data: Dataset
) -> Iterator[dict[str, Any]]:
    low, high = np.hsplit(envelopes(objects.corners), 2)
    sizes = np.where(np.isnan(objects.stated_areas), areas(objects.corners), objects.stated_areas)
    columns = objects.corners.reshape(-1, 8), np.hstack([low, high - low]), sizes, objects.scores
    for name, difficult, corners, box, area, score in zip(
        objects.classes.tolist(),
        objects.difficult.tolist(),
        *(column.round(4).tolist() for column in columns),
        strict=True,
    ):
        yield (
            {"category_id": numbers[name], "bbox": box, "area": area, "iscrowd": 0}
            | {"segmentation": [corners] if data.oriented else []}
            | ({"difficult": difficult} if difficult else {})
            | ({"score": score} if data.predicted else {})
        )
