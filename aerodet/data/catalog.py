"""Converting between aerodet's records and Detectron2's dataset dicts and `Instances`."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import Boxes, BoxMode, Instances, RotatedBoxes

from aerodet.data.benchmarks import BENCHMARKS
from aerodet.errors import AerodetError
from aerodet.formats import dota
from aerodet.formats.coco_results import CocoIds
from aerodet.formats.records import LabelledImage, Split, checked
from aerodet.geometry.boxes import boxes_to_corners, envelopes, envelopes_to_corners
from aerodet.geometry.fronts import front_boxes
from aerodet.geometry.objects import Objects
from aerodet.scenes.raster import Raster

Record = dict[str, Any]
"""One of Detectron2's dataset dicts."""


def register(name: str, read: Callable[[], Split], **metadata: Any) -> None:
    """Put a split in Detectron2's catalogs, in place of any of that name. It is read on first use.

    Each annotation has an oriented `bbox` and, as `corners`, the quadrilateral as it was labelled.
    Metadata that aerodet reads: `protocol`, the name of the rules to score by.
    """
    for catalog in (DatasetCatalog, MetadataCatalog):
        catalog.pop(name, None)
    read = cache(read)

    def load() -> list[Record]:
        split = read()
        MetadataCatalog.get(name).thing_classes = list(split.classes)
        MetadataCatalog.get(name).coco_ids = CocoIds(split.image_ids, split.class_ids)
        numbers = {name: number for number, name in enumerate(split.classes)}
        return [_to_record(image, numbers) for image in split.images]

    DatasetCatalog.register(name, cache(load))
    MetadataCatalog.get(name).set(**metadata)


def register_dota(
    name: str, folder: Path | str, classes: Sequence[str] | None = None, **metadata: Any
) -> None:
    """Register a folder with `images/` and `labelTxt/`. Classes default to those it holds."""
    classes = [classes] if isinstance(classes, str) else classes
    register(name, lambda: dota.read_split(Path(folder), classes), **metadata)


def load_dataset(name: str) -> tuple[list[Record], list[str]]:
    """Return the records and class names of any data set in Detectron2's catalog."""
    if name not in DatasetCatalog:
        raise AerodetError(f"No data set is registered as '{name}'.")
    records = DatasetCatalog.get(name)
    classes = MetadataCatalog.get(name).get("thing_classes")
    if classes is None:
        raise AerodetError(f"The data set '{name}' has no thing_classes in its metadata.")
    return records, list(classes)


def load_split(name: str) -> Split:
    """Return any data set in Detectron2's catalog as a split."""
    records, classes = load_dataset(name)
    images = [
        LabelledImage(
            str(record["image_id"]),
            Path(record["file_name"]),
            record_objects(record, classes),
            area=record.get("labelled_area"),
        )
        for record in records
    ]
    metadata = MetadataCatalog.get(name)
    # Detectron2's own COCO reader leaves the file's ids in this form.
    numbers = metadata.get("thing_dataset_id_to_contiguous_id", {})
    ids = metadata.get("coco_ids") or CocoIds(
        {str(r["image_id"]): r["image_id"] for r in records} if numbers else {},
        {classes[index]: number for number, index in numbers.items()},
    )
    return Split(images, tuple(classes), ids.images, ids.classes)


def _to_record(image: LabelledImage, numbers: dict[str, int]) -> Record:
    objects = image.objects
    with Raster(image.path) as raster:
        size = {"height": raster.height, "width": raster.width, "resolution": raster.resolution}
    size |= {} if image.area is None else {"labelled_area": image.area}
    columns = objects.boxes, objects.corners, objects.classes, objects.difficult
    annotations = [
        {
            "bbox": box,
            "bbox_mode": BoxMode.XYWHA_ABS,
            "corners": corners,
            "category_id": numbers[name],
            "difficult": difficult,
        }
        for box, corners, name, difficult in zip(*(c.tolist() for c in columns), strict=True)
    ]
    for row in np.flatnonzero(np.isfinite(objects.stated_areas)):
        annotations[row]["area"] = float(objects.stated_areas[row])
    for row in np.flatnonzero(objects.model_made):
        annotations[row]["score"] = float(objects.scores[row])
    return {"file_name": str(image.path), "image_id": image.id, **size, "annotations": annotations}


def record_objects(record: Record, classes: Sequence[str]) -> Objects:
    """Return a record's labels, whichever of Detectron2's box modes they use."""
    annotations = record.get("annotations", [])
    locations = [f"{record['file_name']}, object {n + 1}" for n in range(len(annotations))]
    for location, annotation in zip(locations, annotations, strict=True):
        if not 0 <= annotation["category_id"] < len(classes):
            raise AerodetError(
                f"{location}: category_id {annotation['category_id']} is not one of the "
                f"{len(classes)} classes."
            )
    objects = Objects.from_corners(
        [_annotation_corners(annotation) for annotation in annotations],
        [classes[annotation["category_id"]] for annotation in annotations],
        scores=[annotation.get("score", 1) for annotation in annotations],
        difficult=[a.get("difficult", 0) or a.get("iscrowd", 0) for a in annotations],
        stated_areas=[annotation.get("area", np.nan) for annotation in annotations],
    )
    return checked(objects, locations)


def _annotation_corners(annotation: Record) -> Any:
    if "corners" in annotation:
        return annotation["corners"]
    box, mode = [float(value) for value in annotation["bbox"]], annotation["bbox_mode"]
    if len(box) == 5:
        return boxes_to_corners(box)[0]
    return envelopes_to_corners(BoxMode.convert(box, mode, BoxMode.XYXY_ABS))[0]


def to_instances(
    objects: Objects,
    classes: Sequence[str],
    size: tuple[int, int],
    oriented: bool = True,
    heading: bool = False,
) -> Instances:
    """Return labels as oriented boxes or as their envelopes. `size` is (height, width).

    With `heading`, a box's angle runs over the full circle, and its top side is the first side.
    """
    if oriented:
        values = front_boxes(objects.corners) if heading else objects.boxes
        boxes = RotatedBoxes(torch.from_numpy(values))
    else:
        boxes = Boxes(torch.from_numpy(envelopes(objects.corners)))
        boxes.clip(size)
    index = {name: number for number, name in enumerate(classes)}
    return Instances(
        size,
        gt_boxes=boxes,
        gt_classes=torch.tensor([index[name] for name in objects.classes], dtype=torch.int64),
    )


def predicted_objects(
    instances: Instances, classes: Sequence[str], heading: bool = False
) -> Objects:
    """Return a model's oriented or horizontal detections, without any that are not finite."""
    instances = instances.to("cpu")
    boxes, scores = instances.pred_boxes.tensor.numpy(), instances.scores.float().numpy()
    kept = np.isfinite(boxes).all(1) & np.isfinite(scores)
    to_corners = boxes_to_corners if boxes.shape[1] == 5 else envelopes_to_corners
    names = np.array(classes, str)[instances.pred_classes.numpy()[kept]]
    return Objects.from_corners(to_corners(boxes[kept]), names, scores[kept], has_front=heading)


for _benchmark in BENCHMARKS.values():
    if _benchmark.name not in DatasetCatalog:  # a user's own set of that name stays
        register(_benchmark.name, _benchmark.read, protocol=_benchmark.protocol)
