"""Writing Label Studio's tasks: `tasks.json` for each split, and the interface that they need.

The tasks name their images as Label Studio's local storage serves them, with the folder above the
output as its document root.
"""

import cmath
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np
import PIL.Image

from aerodet.conversion.dataset import Dataset, Item, save_text
from aerodet.conversion.rectangles import Shape, shapes_of
from aerodet.formats.label_studio import DIFFICULT, ORIGINAL
from aerodet.outputs import write_output
from aerodet.scenes.bands import rgb
from aerodet.scenes.raster import Raster

_SHOWN_BY_BROWSERS = (".png", ".jpg", ".jpeg", ".bmp", ".webp")
_BOX = ("x", "y", "width", "height")


def write(data: Dataset) -> None:
    for split, items in data.splits.items():
        folder, tasks = data.folder_of(split), []
        for item in items:
            work: dict[str, Any] = {"result": list(_results(item, data.predicted))}
            if data.predicted:
                scores = item.objects.scores
                work["model_version"] = "aerodet"
                work |= {"score": round(scores.mean(), 4)} if len(scores) else {}
            section = "predictions" if data.predicted else "annotations"
            tasks.append({"data": _task_data(data, item, folder), section: [work]})
        # With a checksum, by which the reader tells it from an export.
        write_output(folder / "tasks.json", json.dumps(tasks))
    save_text(data.folder / "interface.xml", _interface(data))


def _task_data(data: Dataset, item: Item, folder: Path) -> dict[str, str]:
    def address(path: Path) -> str:
        stored = Path(data.destination.resolve().name, path.relative_to(data.folder))
        return f"/data/local-files/?d={quote(stored.as_posix())}"

    image = data.add_image(item, folder / "images")
    if image.suffix.lower() in _SHOWN_BY_BROWSERS and not item.header.deep:
        return {"image": address(image)}
    preview = folder / "previews" / f"{item.name}.jpg"
    preview.parent.mkdir(parents=True, exist_ok=True)
    with Raster(item.header.source, **data.raster_options) as raster:
        PIL.Image.fromarray(rgb(raster.read())).save(preview, quality=95, subsampling=0)
    return {"image": address(preview), ORIGINAL: address(image)}


def _results(item: Item, predicted: bool) -> Iterator[dict[str, Any]]:
    width, height = item.size
    common = {"to_name": "image", "original_width": width, "original_height": height}
    for number, shape in enumerate(shapes_of(item.objects), 1):
        region = common | {"id": f"r{number}", "image_rotation": 0}
        region |= {"score": shape.score} if predicted else {}
        geometry = _in_percent(shape, width, height)
        # Label Studio refuses a whole import if one prediction has a number above 100.
        if predicted and np.max(geometry.get("points") or [geometry[key] for key in _BOX]) > 100:
            corners = np.minimum(shape.corners, item.size).tolist()
            geometry = _in_percent(shape._replace(corners=corners, rectangle=None), width, height)
        tool = "polygon" if "points" in geometry else "rectangle"
        value = geometry | {f"{tool}labels": [shape.name]}
        yield region | {"from_name": tool, "type": f"{tool}labels", "value": value}
        if shape.difficult:
            value = geometry | {"choices": [DIFFICULT]}
            yield region | {"from_name": "flags", "type": "choices", "value": value}


def _in_percent(shape: Shape, width: int, height: int) -> dict[str, Any]:
    """Return a shape in percent of the image's sides."""
    if not shape.rectangle:
        points = [[100 * x / width, 100 * y / height] for x, y in shape.corners]
        return {"points": points, "closed": True}
    x, y, w, h, clockwise = shape.rectangle
    # The box rotates about its first corner.
    first = complex(x, y) - complex(w, h) * cmath.rect(0.5, math.radians(clockwise))
    fractions = first.real / width, first.imag / height, w / width, h / height
    percents = (round(100 * fraction, 8) for fraction in fractions)
    return dict(zip(_BOX, percents, strict=True), rotation=clockwise)


def _interface(data: Dataset) -> str:
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    for tool in "rectangle", "polygon":
        SubElement(view, "Header", value=f"{tool.title()}s", size="6")
        labels = SubElement(view, f"{tool.title()}Labels", name=tool, toName="image")
        if tool == "rectangle":
            labels.set("canRotate", str(data.oriented).lower())
        for name in data.classes:
            SubElement(labels, "Label", value=name)
    flags = SubElement(view, "Choices", name="flags", toName="image", perRegion="true")
    flags.set("choice", "multiple")
    SubElement(flags, "Choice", value=DIFFICULT)
    indent(view)
    return f"{tostring(view, 'unicode')}\n"
