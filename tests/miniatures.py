"""Miniature copies of the benchmarks' official layouts, and the pieces that they are made of.

Each `write_<benchmark>(root)` fills the folder that DETECTRON2_DATASETS names. The files are
written here from scratch, not by aerodet's own writers.
"""

import json
import zlib

import numpy as np
import rasterio
from PIL import Image, ImageDraw

QUADS = ([10, 10, 50, 10, 50, 30, 10, 30], [60, 70, 92, 46, 98, 54, 66, 78])
ENVELOPES = ([10, 10, 50, 30], [60, 46, 98, 78])
"""The two objects of every miniature image."""

UTM = "EPSG:32633", rasterio.Affine(0.5, 0, 500000, 0, -0.5, 4000000)
_IDS = {"train": (1, 2), "val": (3, 4), "test": (5, 6)}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def write_image(path, width=200, height=100):
    """Write the two objects on noise that differs from one file name to the next."""
    rng = np.random.default_rng(zlib.crc32(path.name.encode()))
    image = Image.fromarray(rng.integers(40, 48, (height, width, 3), np.uint8))
    for quad in QUADS:
        ImageDraw.Draw(image).polygon(quad, fill=(230, 220, 200))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def write_geotiff(path, crs=UTM[0], transform=UTM[1]):
    path.parent.mkdir(parents=True, exist_ok=True)
    profile = {"width": 200, "height": 100, "count": 3, "dtype": "uint8"}
    with rasterio.open(path, "w", driver="GTiff", crs=crs, transform=transform, **profile) as file:
        file.write(np.full((3, 100, 200), 90, np.uint8))
    return path


def write_split(folder, classes_of):
    """Write a split in DOTA's layout, with one object per class name given for each image."""
    for name, classes in classes_of.items():
        write_image(folder / "images" / f"{name}.png")
        write(folder / "labelTxt" / f"{name}.txt", _dota_lines(classes))
    return folder


def element(tag, **children):
    inner = "".join(f"<{name}>{value}</{name}>" for name, value in children.items())
    return f"<{tag}>{inner}</{tag}>"


def xml(objects, width=200, height=100):
    """Return a VOC file of (class, box element, difficult) objects, the first on line 3."""
    lines = [
        f"<object><name>{name}</name><difficult>{flag}</difficult>{box}</object>"
        for name, box, flag in objects
    ]
    size = element("size", width=width, height=height)
    return "\n".join(["<annotation>", size, *lines, "</annotation>"])


def bndbox(x0, y0, x1, y1):
    return element("bndbox", xmin=x0, ymin=y0, xmax=x1, ymax=y1)


def dior_robndbox(quad):
    corners = ("left_top", "right_top", "right_bottom", "left_bottom")
    tags = [f"{axis}_{corner}" for corner in corners for axis in "xy"]
    return element("robndbox", **dict(zip(tags, quad, strict=True)))


def _dota_lines(classes):
    rows = zip(QUADS, classes, strict=False)
    return "".join(f"{' '.join(map(str, quad))} {name} 0\r\n" for quad, name in rows)


def _write_dota(folder, labels, classes, test="test"):
    for split, numbers in _IDS.items():
        for number in numbers:
            name = f"P{number:04d}"
            write_image(folder / (test if split == "test" else split) / "images" / f"{name}.png")
            if split != "test":
                text = f"imagesource:GoogleEarth\r\ngsd:0.5\r\n{_dota_lines(classes)}"
                write(folder / split / labels.format(split=split) / f"{name}.txt", text)


def write_dota_v1(root):
    _write_dota(root / "DOTA", "labelTxt-v1.0/labelTxt", ("plane", "ship"))


def write_dota_v15(root):
    for labels in "DOTA-v1.5_{split}", "DOTA-v1.5_{split}_hbb":
        _write_dota(root / "DOTA", f"labelTxt-v1.5/{labels}", ("plane", "container-crane"))


def write_dota_v2(root):
    labels = "labelTxt-v2.0/DOTA-v2.0_{split}"
    _write_dota(root / "DOTA-v2.0", labels, ("plane", "helipad"), test="test-dev")


def _write_dior(root, labels, boxes):
    folder = root / "DIOR"
    text = xml(zip(("airplane", "Expressway-Service-area"), boxes, (0, 1), strict=True))
    for split, numbers in _IDS.items():
        names = [f"{number:05d}" for number in numbers]
        write(folder / "ImageSets" / "Main" / f"{split}.txt", "\r\n".join(names))
        images = folder / ("JPEGImages-test" if split == "test" else "JPEGImages-trainval")
        for name in names:
            write_image(images / f"{name}.jpg")
            write(folder / "Annotations" / labels / f"{name}.xml", text)


def write_dior_r(root):
    _write_dior(root, "Oriented Bounding Boxes", map(dior_robndbox, QUADS))


def write_dior(root):
    _write_dior(root, "Horizontal Bounding Boxes", [bndbox(*box) for box in ENVELOPES])


def _write_ai_tod(root, file_name, classes):
    for split, numbers in (_IDS | {"trainval": _IDS["train"] + _IDS["val"]}).items():
        images = [{"id": n, "file_name": f"{n}.png", "width": 200, "height": 100} for n in numbers]
        for image in images:
            write_image(root / "AI-TOD" / "images" / split / image["file_name"])
        annotations = [
            {
                "id": 2 * number + index,
                "image_id": number,
                "category_id": index,
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "area": (x1 - x0) * (y1 - y0),
                "iscrowd": 0,
            }
            for number in numbers
            for index, (x0, y0, x1, y1) in enumerate(ENVELOPES)
        ]
        categories = [{"id": index, "name": name} for index, name in enumerate(classes)]
        document = {"images": images, "annotations": annotations, "categories": categories}
        write(root / "AI-TOD" / "annotations" / file_name.format(split), json.dumps(document))


def write_aitod_v1(root):
    _write_ai_tod(root, "aitod_{}_v1.json", ("airplane", "wind-mill"))


def write_aitod_v2(root):
    _write_ai_tod(root, "aitodv2_{}.json", ("airplane", "person"))


WRITERS = {
    "dota_v1": write_dota_v1,
    "dota_v1.5": write_dota_v15,
    "dota_v2": write_dota_v2,
    "dior_r": write_dior_r,
    "dior": write_dior,
    "aitod_v1": write_aitod_v1,
    "aitod_v2": write_aitod_v2,
}
"""By the registered names, less their `_<split>`."""


def write_all(root):
    for writer in WRITERS.values():
        writer(root)


TOOL_FORMATS = "labelme", "cvat", "label-studio", "csv", "hrsc", "fair1m", "visdrone", "ucas-aod"


def tool_labels(name):
    """Return, by path, files with the two objects of `images/a.tif` in one of `TOOL_FORMATS`.

    The second is 40 by 10 about (79, 62), turned by 36.87° counter-clockwise.
    """
    points = [np.reshape(quad, (4, 2)).tolist() for quad in QUADS]
    match name:
        case "labelme":
            shapes = [
                {"label": "ship", "shape_type": "rectangle", "points": [[50, 30], [10, 10]]},
                {"label": "ship", "shape_type": "rotation", "points": points[1]},
            ]
            document = {
                "shapes": shapes,
                "imagePath": "a.tif",
                "imageWidth": 200,
                "imageHeight": 100,
            }
            return {"images/a.json": json.dumps(document)}
        case "cvat":
            return {
                "annotations.xml": "<annotations><meta><job><labels><label><name>ship</name>"
                '</label></labels></job></meta>\n<image name="a.tif" width="200" height="100">\n'
                '<polygon label="ship" points="10,10;50,10;50,30;10,30"/><tag label="day"/>\n'
                '<box label="ship" xtl="59" ytl="57" xbr="99" ybr="67" rotation="323.13"/>\n'
                "</image></annotations>"
            }
        case "label-studio":
            boxes = [
                {"points": [[x / 2, y] for x, y in points[0]], "polygonlabels": ["ship"]},
                {"x": 30, "y": 70, "width": 20, "height": 10, "rotation": 323.13}
                | {"rectanglelabels": ["ship"]},
            ]
            result = [{"original_width": 200, "original_height": 100, "value": v} for v in boxes]
            data = {"image": "/data/upload/1/0a1b2c3d-a.tif"}
            return {
                "export.json": json.dumps([{"data": data, "annotations": [{"result": result}]}])
            }
        case "csv":
            rows = (f"a.tif,{','.join(map(str, box))},ship\n" for box in ENVELOPES)
            return {"boxes.csv": "image_path,xmin,ymin,xmax,ymax,label\n" + "".join(rows)}
        case "hrsc":
            ships = (
                element("HRSC_Object", mbox_cx=x, mbox_cy=y, mbox_w=40, mbox_h=h, mbox_ang=angle)
                for x, y, h, angle in ((30, 20, 20, 0), (79, 62, 10, -0.6435))
            )
            return {"Annotations/a.xml": element("HRSC_Image", HRSC_Objects="\n".join(ships))}
        case "fair1m":
            rings = ("".join(f"<point>{x},{y}</point>" for x, y in [*p, p[0]]) for p in points)
            ships = (element("object", possibleresult="<name>ship</name>", points=r) for r in rings)
            return {"labelXml/a.xml": element("annotation", objects="\n".join(ships))}
        case "visdrone":
            lines = "10,10,40,20,1,4,0,0\n150,0,50,100,0,0,0,0\n60,46,38,32,1,4,0,1,\n"
            return {"annotations/a.txt": lines}
    lines = (f"ship {' '.join(map(str, quad))} 0 0 0 9 9\n" for quad in QUADS)
    return {"Annotations/a.txt": "".join(lines)}
