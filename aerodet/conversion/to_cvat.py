"""Writing CVAT for images 1.1: `annotations.xml` and `images/` for each split, which is one task.

`labels.json` has the classes as the raw label editor of a CVAT task or project takes them.
"""

import json
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from aerodet.conversion.dataset import Dataset, save_text
from aerodet.conversion.rectangles import Shape, shapes_of

_DIFFICULT = {"name": "difficult", "input_type": "checkbox", "default_value": "false"}


def write(data: Dataset) -> None:
    for split, items in data.splits.items():
        root, folder = Element("annotations"), data.folder_of(split) / "images"
        _add_texts(root, version="1.1")
        task = SubElement(SubElement(root, "meta"), "task")
        _add_texts(task, name=split, size=str(len(items)), mode="annotation")
        labels = SubElement(task, "labels")
        for name in data.classes:
            _add_texts(label := SubElement(labels, "label"), name=name, type="any")
            attribute = SubElement(SubElement(label, "attributes"), "attribute")
            _add_texts(attribute, **_DIFFICULT, mutable="False", values="false")
        for number, item in enumerate(items):
            name = data.add_image(item, folder).relative_to(folder).as_posix()
            width, height = map(str, item.size)
            image = SubElement(root, "image", id=str(number), name=name, width=width, height=height)
            for shape in shapes_of(item.objects):
                _add_shape(image, shape, "auto" if data.predicted else "manual")
        indent(root)
        text = f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'
        save_text(folder.with_name("annotations.xml"), text)
    attributes = [_DIFFICULT | {"mutable": False, "values": ["false"]}]
    classes = [{"name": name, "type": "any", "attributes": attributes} for name in data.classes]
    save_text(data.folder / "labels.json", json.dumps(classes, indent=2, ensure_ascii=False))


def _add_texts(parent: Element, /, **texts: str) -> None:
    for tag, text in texts.items():
        SubElement(parent, tag).text = text


def _add_shape(image: Element, shape: Shape, source: str) -> None:
    if shape.rectangle:
        x, y, w, h, clockwise = shape.rectangle
        numbers = {"xtl": x - w / 2, "ytl": y - h / 2, "xbr": x + w / 2, "ybr": y + h / 2}
        numbers |= {"rotation": clockwise} if clockwise else {}
        tag, geometry = "box", {key: f"{value:.4f}" for key, value in numbers.items()}
    else:
        tag, geometry = "polygon", {"points": ";".join(f"{x},{y}" for x, y in shape.corners)}
    common = {"label": shape.name, "source": source, "occluded": "0"}
    element = SubElement(image, tag, common | geometry, z_order="0")
    if shape.difficult:
        SubElement(element, "attribute", name="difficult").text = "true"
