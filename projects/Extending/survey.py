"""A data set of your own: a folder of images with one table, `objects.csv`."""

import csv
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode

from aerodet.scenes.raster import Raster

CLASSES = ["boat", "truck", "wagon"]
BOX = "cx", "cy", "w", "h", "degrees"


def read_survey(folder: Path) -> list[dict[str, Any]]:
    """Return Detectron2's dataset dicts, with angles counter-clockwise."""
    records: dict[str, dict[str, Any]] = {}
    for path in sorted(folder.glob("*.png")):
        with Raster(path) as raster:
            size = {"height": raster.height, "width": raster.width}
        records[path.name] = {
            "file_name": str(path),
            "image_id": path.stem,
            "annotations": [],
        } | size
    with (folder / "objects.csv").open(newline="", encoding="utf-8-sig") as table:
        for row in csv.DictReader(table):
            box = {"bbox": [float(row[name]) for name in BOX], "bbox_mode": BoxMode.XYWHA_ABS}
            box["category_id"] = CLASSES.index(row["class"])
            records[row["image"]]["annotations"].append(box)
    return list(records.values())


def register_survey(name: str, folder: Path) -> None:
    DatasetCatalog.register(name, lambda: read_survey(folder))
    MetadataCatalog.get(name).thing_classes = CLASSES
