"""Feed damaged files to a reader: `python -m tests.fuzz TARGET --seconds N [--seed S]`.

Each input must give a valid result or a short `AerodetError`. Any other exception, a Python warning
or a slow input is a finding. The first of each kind is saved with its files, and `--replay FOLDER`
runs those again. After a crash in a C library, the input is in the folder `current`.
"""

import argparse
import copy
import io
import json
import logging
import random
import re
import shutil
import signal
import tempfile
import time
import traceback
import warnings
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import shapely
import yaml

from aerodet.data.checking import check
from aerodet.errors import AerodetError
from aerodet.files import checked_path
from aerodet.formats import coco, dota, limits, problems, voc, yolo
from aerodet.formats.choices import LabelOptions
from aerodet.formats.coco_results import CocoIds
from aerodet.formats.detections import read_detections
from aerodet.formats.patches import patches_from_names, read_manifest
from aerodet.formats.registry import find_sources
from tests import miniatures
from tests.miniatures import QUADS, bndbox, dior_robndbox, element, write, write_geotiff, xml

# A reader whose time grows with the square of an input of this size takes several seconds.
LONGEST = 100_000
SLOW_SECONDS = 2
LONGEST_MESSAGE = 5000
IMAGE = "images/a.tif"

# Mutations

NUMBERS = [
    *("0", "-0.0", "1", "-1", "2", "0.5", "1e-320", "9e14", "-9e14", "9e38", "1e308", "-1e308"),
    *(
        "1e400",
        "nan",
        "NaN",
        "inf",
        "-Infinity",
        ".inf",
        ".nan",
        "256",
        "4294967296",
        "0x1f",
        "1_0",
    ),
    *("1,5", "1:30", "٣", "²", "9" * 20, "9" * 400, "9" * 5000, "0x" + "f" * 5000),
]
WORDS = [
    *(
        "",
        " ",
        "\t",
        "\n",
        "\r",
        "\0",
        "\x01",
        "\x1c",
        "\x85",
        "\xa0",
        "\u2003",
        "\ufeff",
        "\u0301",
    ),
    *"\"',;:[]{}<>&*!#%/\\-.",
    *("null", "true", "~", "..", "a", "a.tif", "images", "油罐", "x" * 300, "a/" * 400, "%00"),
    *("\\ud800", "\\u0000", '"\\UFFFFFFFF"', "2024-13-01", "&a ", "*a", "<<: *a", "? ", "---\n"),
    *("!!int ", "!!bool ", "!!float ", "!!timestamp ", "!!binary ", "!!set ", "!!python/name:id "),
    *(
        "&e;",
        "&#0;",
        "<![CDATA[",
        "<!--",
        '<!DOCTYPE a [<!ENTITY e "x">]>',
        "<object>",
        "</object>",
    ),
    *('<?xml version="1.0" encoding="utf-7"?>', "a__1__0___0"),
]
VALUES = [
    *(None, True, False, 0, -1, 1.5, 9e14, 9e38, 1e308, -1e308, 10**400, np.nan, np.inf, "\ud800"),
    *([], {}, [[]], [None], [[1, 2]], [1, 2, 3], {"a": 1}, "Polygon", "MultiPolygon", "Feature"),
]
_TOKEN = re.compile(rb"[\w.+-]+|\s+|.", re.DOTALL)
_NUMBER = re.compile(rb"-?\d[\d.e-]*")


def change_bytes(rng, data):
    start = rng.randint(0, len(data))
    end = start + rng.choice([0, 1, 1, 2, 4, 16])
    if rng.random() < 0.1:
        return data[:start]
    size = rng.choice([end - start, end - start, rng.randrange(4)])
    return (
        data[:start] + rng.choice([rng.randbytes(size), b"\xff" * size, bytes(size)]) + data[end:]
    )


def change_number(rng, data):
    if not (matches := list(_NUMBER.finditer(data))):
        return data
    match, new = rng.choice(matches), rng.choice([*NUMBERS, *(m[0].decode() for m in matches[:9])])
    if rng.random() < 0.3:  # all at once, so that a ring stays closed and an id still matches
        return _NUMBER.sub(lambda m: new.encode() if m[0] == match[0] else m[0], data)
    return data[: match.start()] + new.encode() + data[match.end() :]


def change_tokens(rng, data):
    tokens = _TOKEN.findall(data) or [b""]
    start = rng.randrange(len(tokens))
    end = start + rng.choice([0, 1, 1, 1, 3, 8])
    run, word = b"".join(tokens[start:end]), rng.choice(WORDS).encode()
    if rng.random() < 0.03:
        piece = rng.choice([run, word]) or b"1"
        new = piece * (rng.choice([200, 3000, LONGEST // 2]) // len(piece))
    else:
        new = rng.choice([b"", word, word, word + run, run * 2, rng.choice(tokens)])
    return b"".join([*tokens[:start], new, *tokens[end:]])


def change_tree(load, dump, rng, data):
    """Replace, drop, wrap or repeat one value of a JSON or YAML document."""
    root = [load(data)]
    slots = [(root, 0)]
    for parent, key in slots:  # grows while it is walked
        if isinstance(value := parent[key], dict | list) and len(slots) < 1000:
            slots += [(value, k) for k in (value if isinstance(value, dict) else range(len(value)))]
    (parent, key), (other, other_key) = rng.choice(slots), rng.choice(slots)
    match rng.randrange(6):
        case 0 if parent is not root:
            del parent[key]
        case 1:
            parent[key] = copy.deepcopy(other[other_key])
        case 2:
            for _ in range(rng.choice([1, 1, 1, 150])):
                parent[key] = [parent[key]]
        case 3 if isinstance(parent, list):
            parent.append(parent[key])
        case 3 if isinstance(other_key, str):
            parent[other_key] = copy.deepcopy(other[other_key])
        case _:
            parent[key] = rng.choice(rng.choice([VALUES, VALUES, WORDS]))
    return dump(root[0]).encode()


def change_xml(rng, data):
    root = ElementTree.fromstring(data)
    one, other = rng.choices(list(root.iter()), k=2)
    match rng.randrange(5):
        case 0:
            one.clear()
        case 1:
            one.tag = other.tag
        case 2:
            one.insert(0, copy.deepcopy(other))
        case 3 if one.attrib:
            one.set(rng.choice(sorted(one.attrib)), rng.choice(NUMBERS + WORDS))
        case _:
            one.text = rng.choice(NUMBERS + WORDS)
    return ElementTree.tostring(root)


change_json = partial(change_tree, json.loads, json.dumps)
change_yaml = partial(change_tree, yaml.safe_load, yaml.safe_dump)
TEXT = [change_bytes, change_number, change_number, change_tokens, change_tokens]
CHANGES = {
    ".json": TEXT + [change_json] * 8,
    ".geojson": TEXT + [change_json] * 8,
    ".yaml": TEXT + [change_yaml] * 3,
    ".xml": TEXT + [change_xml] * 4,
    ".txt": TEXT,
    ".csv": TEXT,
    ".prj": TEXT,
}


def mutate(rng, files):
    name = rng.choice(sorted(files))
    data = files[name]
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        change = rng.choice(CHANGES.get(Path(name).suffix, [change_bytes]))
        # An earlier change may have left a document that has no structure to change.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            data = change(rng, data)[: max(LONGEST, len(data))]
    return files | {name: data}


# What counts as valid


def assert_valid(objects):
    assert objects.corners.shape == (len(objects), 4, 2)
    assert np.isfinite(objects.corners).all() and np.isfinite(objects.scores).all()
    assert (objects.difficult <= 2).all()
    for name in objects.classes.tolist():
        assert name.encode() and len(name) <= limits.NAME_LENGTH, name


def read_labels(format, parse, folder, thorough):
    """Read with `parse` alone or, which is slower, as training and `check` do."""
    if parse and not thorough:
        images = parse(folder)
    else:
        if thorough:
            findings = check(folder, options=LabelOptions(format))
            json.dumps(findings.summary, allow_nan=False)
            assert all(len(problem.message) <= LONGEST_MESSAGE for problem in findings.problems)
        images = [image for s in find_sources(format, folder) for image in s.read().images]
    for image in images:
        assert_valid(image.objects)
        assert len(image.locations) == len(image.objects)


def read_data_yaml(folder, thorough):
    """A `data.yaml` may name any folder, but the fuzzer is not to list the whole disk."""

    def inside(text):
        if checked_path(text).startswith(("/", "\\")) or ".." in text:
            raise AerodetError("leaves the folder.")
        return text

    with mock.patch.object(yolo, "checked_path", inside):
        read_labels("yolo", None, folder, thorough)


def parse_dota(folder):
    with problems.collecting():  # so that a broken line does not hide the rest
        return [dota.read_image("a", folder / IMAGE, folder / "labelTxt/a.txt")]


def parse_voc(folder):
    with problems.collecting():
        return [voc.read_image("a", folder / IMAGE, folder / "Annotations/a.xml")]


def parse_coco(folder):
    with problems.collecting():
        return coco.read(folder / "a.json", folders=[folder / "images"]).images


def read_found(name, folder, thorough):
    ids = CocoIds({"a": 17}, {"ship": 1}) if thorough else CocoIds()
    found = read_detections(folder / name, lambda _: ids, {"a": folder / IMAGE})
    for objects in found.images.values():
        assert_valid(objects)
        assert set(objects.classes.tolist()) <= set(found.classes)
    with suppress(AerodetError):
        patches_from_names(found.images, "devkit")


def read_patches(folder, thorough):
    cut = read_manifest(folder)
    for objects in cut.labels.values():
        assert_valid(objects)
    for patch in cut.patches.values():
        assert patch.scene in cut.labels and 0 < patch.scale < np.inf
        assert isinstance(patch.x, int) and isinstance(patch.y, int)


@cache
def default_config():
    from detectron2.config import get_cfg  # only here, as it imports PyTorch

    from aerodet.config import add_aerodet_config

    cfg = get_cfg()
    add_aerodet_config(cfg)
    return cfg


def read_config(folder, thorough):
    from aerodet.config import flatten, merge_file

    cfg = default_config().clone()
    merge_file(cfg, folder / "a.yaml")
    for (key, value), (_, usual) in zip(flatten(cfg), flatten(default_config()), strict=True):
        assert type(value) is type(usual) and value == value, key
    if thorough:
        cfg.dump()


# Targets


class Target(NamedTuple):
    """`read(folder, thorough)` reads what `sample()` gives: valid files' contents by name."""

    read: Callable
    sample: Callable


def dota_sample():
    box, turned = (" ".join(map(str, quad)) for quad in QUADS)
    lines = [
        "gsd:null",
        f"{box} ship 0",
        f"{turned} storage tank 1\r",
        box.replace(" ", ";") + ";a",
    ]
    return {"labelTxt/a.txt": "\n".join(lines)}


YOLO = "0 0.5 0.5 0.2 0.2\n1 0.2 0.5 0.4 0.2 0.43 0.28 0.23 0.58\n1 0.1 0.1 0.4 0.2 0.3 0.9\n"
DATA_YAML = "path: .\ntrain: images\nval: [list.txt]\nnc: 2\nnames:\n  0: ship\n  1: storage tank\n"


def voc_sample():
    turn = f"<attributes>{element('attribute', name='rotation', value=300)}</attributes>"
    boxes = (
        bndbox(10, 10, 50, 30) + turn,
        dior_robndbox(QUADS[1]),
        element("robndbox", cx=100, cy=50, w=40, h=20, angle=0.5),
    )
    return {"Annotations/a.xml": xml([("ship", box, 0) for box in boxes])}


def coco_sample():
    annotations = [
        {"bbox": [10, 10, 40, 20], "attributes": {"rotation": 30}, "iscrowd": 1, "area": 12},
        {"bbox": [100, 50, 40, 20, 30], "segmentation": {"counts": "x"}},
        {"segmentation": {"counts": "T33a000002", "size": [20, 9]}},
        {"bbox": [60, 46, 38, 32], "segmentation": [QUADS[1], [70, 70, 80, 60, 75, 50]]},
    ]
    document = {
        "images": [{"id": 17, "file_name": "old/a.tif", "width": 200, "height": 100}],
        "categories": [{"id": 1, "name": "ship"}, {"id": 2, "name": "storage tank"}],
        "annotations": [{"image_id": 17, "category_id": 1} | entry for entry in annotations],
    }
    return {"a.json": json.dumps(document)}


def results_sample():
    boxes = [
        {"bbox": [10, 10, 40, 20], "image_name": "a"},
        {"bbox": [100, 50, 40, 20, 30]},
        {"bbox": [60, 46, 38, 32], "segmentation": [QUADS[1]]},
    ]
    usual = {"image_id": 17, "category_id": 1, "category_name": "ship", "score": 0.9}
    return {"a.json": json.dumps([usual | box for box in boxes])}


BOX = shapely.box(15.0004, 36.1444, 15.0006, 36.1445)
TRIANGLE = shapely.Polygon([(15.0001, 36.1446), (15.0003, 36.1446), (15.0002, 36.1447)])
SHAPES = [BOX, TRIANGLE, shapely.MultiPolygon([BOX, TRIANGLE])]
ATTRIBUTES = {"class": "ship", "difficult": 0, "score": 0.9, "image": "a", "heading": 90.0}


def geojson_sample():
    features = [
        {"type": "Feature", "geometry": shape.__geo_interface__, "properties": ATTRIBUTES}
        for shape in SHAPES
    ]
    crs = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::4326"}}
    document = {"type": "FeatureCollection", "crs": crs, "features": features}
    return {"a.geojson": json.dumps(document)}


def gdal_sample(name, **options):
    import pyogrio.raw

    columns = [np.array([value] * len(SHAPES)) for value in ATTRIBUTES.values()]
    options |= {"crs": "EPSG:4326", "geometry_type": "MultiPolygon", "promote_to_multi": True}
    with tempfile.TemporaryDirectory() as folder:
        shapes = shapely.to_wkb(SHAPES)
        pyogrio.raw.write(Path(folder, name), shapes, columns, list(ATTRIBUTES), **options)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


TASK_1 = "".join(f"a__0.5__8___0 0.9 {' '.join(map(str, quad))}\n" for quad in QUADS)
TASK_2 = "".join(f"a 0.9 {' '.join(map(str, box))}\n" for box in miniatures.ENVELOPES)


def zip_sample():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("Task1_car.txt"), TASK_1)
        archive.writestr(zipfile.ZipInfo("é/Task1_ship.txt"), TASK_1, zipfile.ZIP_DEFLATED)
    return {"a.zip": data.getvalue()}


def manifest_sample():
    document = {
        "format": "aerodet patches 1",
        "patches": {"a__64__8___0": {"scene": "a", "offset": [8, 0], "scale": 1.0}},
        "scenes": {"a": {"corners": QUADS, "classes": ["ship", "car"], "difficult": [0, 2]}},
    }
    return {"manifest.json": json.dumps(document)}


def config_sample():
    return {
        "a.yaml": "_BASE_: [base.yaml]\nSOLVER: {BASE_LR: 1e-3, STEPS: '(7, 9)', MAX_ITER: 20}\n"
        "INPUT:\n  FLIPS: [horizontal]\n  SCALE_RANGE: &a [1, 2.5]\n  VALUE_RANGE: *a\n",
        "base.yaml": "SEED: '3'\nOUTPUT_DIR: out\nMODEL:\n  FAST_PATH: false\n  ORIENTED: 'true'\n",
    }


TARGETS = {
    "dota": Target(partial(read_labels, "dota", parse_dota), dota_sample),
    "yolo": Target(
        partial(read_labels, "yolo", None),
        lambda: {"labels/a.txt": YOLO, "classes.txt": "ship\nstorage tank\n"},
    ),
    "yolo-yaml": Target(read_data_yaml, lambda: {"data.yaml": DATA_YAML, "list.txt": IMAGE}),
    "voc": Target(partial(read_labels, "voc", parse_voc), voc_sample),
    "coco": Target(partial(read_labels, "coco", parse_coco), coco_sample),
    "geojson": Target(partial(read_labels, "vector", None), geojson_sample),
    "shapefile": Target(partial(read_labels, "vector", None), partial(gdal_sample, "a.shp")),
    "geopackage": Target(partial(read_labels, "vector", None), partial(gdal_sample, "a.gpkg")),
    **{
        name: Target(partial(read_labels, name, None), partial(miniatures.tool_labels, name))
        for name in miniatures.TOOL_FORMATS
    },
    "task1": Target(partial(read_found, "Task1_a.txt"), lambda: {"Task1_a.txt": TASK_1}),
    "task2": Target(partial(read_found, "Task2_a.txt"), lambda: {"Task2_a.txt": TASK_2}),
    "zip": Target(partial(read_found, "a.zip"), zip_sample),
    "coco-results": Target(partial(read_found, "a.json"), results_sample),
    "geojson-results": Target(partial(read_found, "a.geojson"), geojson_sample),
    "manifest": Target(read_patches, manifest_sample),
    "config": Target(read_config, config_sample),
}

# Running


class Slow(BaseException):
    """Not an `Exception`, so that no reader can catch it."""


def accepts(target, folder, files):
    """Whether the reader takes the files. A finding is raised."""
    for name, data in files.items():
        write(folder / name, data)
    # By the content, so that a saved input takes the same way again.
    thorough = zlib.crc32(b"".join(files[name] for name in sorted(files))) % 16 == 0
    try:
        with warnings.catch_warnings(action="error"):
            target.read(folder, thorough)
    except AerodetError as error:
        assert len(str(error)) <= LONGEST_MESSAGE, f"{error!s:.200}"
        return False
    return True


def prepare(target, folder):
    """Write the image and the sample, and return the sample, which must be valid."""
    write_geotiff(folder / IMAGE)
    files = {
        name: write(folder / name, data).read_bytes() for name, data in target.sample().items()
    }
    target.read(folder, True)
    return files


def attempts(target, folder, sample, seed, run=accepts):
    """Try inputs without end. Yield each with its finding, or None if it has none."""
    rng, accepted = random.Random(seed), [sample] * 64
    while True:
        files, finding = mutate(rng, rng.choice([sample, rng.choice(accepted)])), None
        try:
            if run(target, folder, files) and sum(map(len, files.values())) < 5000:
                accepted[rng.randrange(len(accepted))] = files
        except (Exception, Slow) as error:
            finding = error
        yield files, finding


def accepts_in_time(*arguments):
    def give_up(*_):
        raise Slow(f"more than {SLOW_SECONDS} s")

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, SLOW_SECONDS)
    try:
        return accepts(*arguments)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def fuzz(name, seconds, seed, out):
    """Run a target for `seconds` of CPU time and return the number of kinds of finding."""
    target, folder = TARGETS[name], out / f"{name}-{seed}" / "current"
    sample, kinds, start = prepare(target, folder), set(), time.process_time()
    inputs = attempts(target, folder, sample, seed, accepts_in_time)
    count = 0
    while (spent := time.process_time() - start) < seconds:
        (_, finding), count = next(inputs), count + 1
        if finding is None:
            continue
        frames = traceback.extract_tb(finding.__traceback__)
        frame = [f for f in frames if Path(f.filename).is_relative_to(Path(__file__).parents[1])]
        frame = [f for f in frame if "site-packages" not in f.filename and f.name != "give_up"][-1]
        kind = f"{type(finding).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        if kind not in kinds:
            kinds.add(kind)
            saved = shutil.copytree(folder, folder.with_name(str(count)), dirs_exist_ok=True)
            report = "".join(traceback.format_exception(finding))
            write(saved.with_suffix(".log"), report.encode(errors="replace"))
            print(f"{saved}: {kind}: {finding!r:.150}", flush=True)
    shutil.rmtree(folder)
    print(f"{name}: {count} inputs in {spent:.1f} CPU seconds, {len(kinds)} kinds of finding.")
    return len(kinds)


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=10, help="of CPU time, for each target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("output/fuzz"), help="for the findings")
    parser.add_argument("--replay", type=Path, metavar="FOLDER", help="run one saved input")
    options = parser.parse_args()
    logging.disable()
    if folder := options.replay:
        target = TARGETS[options.targets[0]]
        files = {name: (folder / name).read_bytes() for name in target.sample()}
        print("Accepted." if accepts(target, folder, files) else "Refused.")
        return 0
    found = [fuzz(name, options.seconds, options.seed, options.out) for name in options.targets]
    return int(any(found))


if __name__ == "__main__":
    raise SystemExit(main())
