"""Writing Ultralytics' layout: `data.yaml`, and `images/` and `labels/` for each split."""

import logging

import numpy as np
import yaml

from aerodet.conversion.dataset import Dataset, save_text
from aerodet.geometry.boxes import Floats, envelopes
from aerodet.geometry.polygons import areas

logger = logging.getLogger(__name__)


def write(data: Dataset) -> None:
    numbers = {name: number for number, name in enumerate(data.classes)}
    folders, cut, difficult = {}, 0, 0
    for split, items in data.splits.items():
        images = data.folder_of(split) / "images"
        key = split if split in ("val", "test") else "train"
        folders[key] = images.relative_to(data.folder).as_posix()
        for item in items:
            data.add_image(item, images)
            corners = item.objects.corners / item.size
            # Ultralytics drops a whole image if a box's centre or size is not within 0 to 1.
            boxes = _horizontal_boxes(corners)
            beyond = ((boxes < 0) | (boxes > 1)).any(1)
            corners[beyond] = corners[beyond].clip(0, 1)
            cut += int(beyond.sum())
            difficult += int(np.count_nonzero(item.objects.difficult))
            rows = corners.reshape(-1, 8) if data.oriented else _horizontal_boxes(corners)
            kept = areas(corners) > 0
            lines = (
                f"{numbers[name]} {' '.join(f'{value:.9f}' for value in row)}\n"
                for name, row in zip(item.objects.classes[kept], rows[kept].tolist(), strict=True)
            )
            save_text(images.with_name("labels") / f"{item.name}.txt", "".join(lines))
    if cut:
        logger.info("%d boxes reach too far past their image for YOLO and are cut to it.", cut)
    if difficult:
        logger.warning(
            "YOLO has no difficult flag, so %d difficult objects become ordinary.", difficult
        )
    # Ultralytics needs both keys.
    splits = {"train": None, "val": folders.get("train")} | folders
    document = splits | {"names": dict(enumerate(data.classes))}
    text = yaml.safe_dump(document, allow_unicode=True, sort_keys=False)
    save_text(data.folder / "data.yaml", text)


def _horizontal_boxes(corners: Floats) -> Floats:
    """Return cx, cy, w, h of the corners' envelopes."""
    low, high = np.hsplit(envelopes(corners), 2)
    return np.hstack([(low + high) / 2, high - low])
