import math

import numpy as np
import pytest
from PIL import Image, ImageOps

from aerodet.data.layouts import find_splits, read_labels, scoring_split, training_splits
from aerodet.errors import AerodetError
from aerodet.geometry import polygon_iou
from aerodet.geometry.boxes import envelopes
from tests import miniatures
from tests.miniatures import QUADS, bndbox, dior_robndbox, element, write, xml

TURN = f"<attributes>{element('attribute', name='rotation', value=300)}</attributes>"
# The rectangle of 40 by 20 about (100, 50), turned by 60° counter-clockwise.
TURNED = [81.34, 62.32, 101.34, 27.68, 118.66, 37.68, 98.66, 72.32]
CORNERS = {f"{'xy'[n % 2]}{n // 2 + 1}": value for n, value in enumerate(QUADS[1])}
SSDD = {"cx": 100, "cy": 50, "w": 20, "h": 40, "theta": 30}


def robndbox(angle):
    return element("robndbox", cx=100, cy=50, w=40, h=20, angle=angle)


@pytest.mark.parametrize(
    ("box", "corners"),
    [
        (bndbox(10, 10, 50, 30), QUADS[0]),
        (bndbox(50, 30, 10, 10), QUADS[0]),
        (dior_robndbox(QUADS[1]) + "<angle>5</angle>", QUADS[1]),
        (robndbox(2 * math.pi / 3), TURNED),
        (bndbox(80, 40, 120, 60) + TURN, TURNED),
        (bndbox(60, 46, 98, 78) + element("polygon", **CORNERS), QUADS[1]),
        (element("rotated_bndbox", **CORNERS), QUADS[1]),
        (element("rotated_bndbox", **{f"rotated_bbox_{k}": v for k, v in SSDD.items()}), TURNED),
    ],
)
def test_kinds_of_box_need_no_image(tmp_path, box, corners):
    objects = read_labels(write(tmp_path / "a.xml", xml([("ship", box, 1)])))["a"]
    assert polygon_iou(objects.corners, np.reshape(corners, (1, 4, 2)) * 1.0) > 0.999
    assert objects.difficult.tolist() == [1]


@pytest.mark.parametrize("encoding", ["UTF-16", "ISO-8859-1"])
def test_the_declared_encoding_is_used(tmp_path, encoding):
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + xml([("bâteau", robndbox(0), 0)])
    write(tmp_path / "a.xml", text.encode(encoding))
    assert read_labels(tmp_path)["a"].classes.tolist() == ["bâteau"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (xml([("ship", robndbox(45), 0)]), "a.xml:3: the angle 45 is not in radians"),
        ("\n" + xml([("ship", bndbox(1, 1, "", 4), 0)]), "a.xml:4: <bndbox> has no <xmax>"),
        (xml([("a", bndbox(1, 1, 4, 4) + "<angle>9</angle>", 0)]), "a.xml:3: .*with <angle>"),
        (xml([("", robndbox(0), 0)]), "a.xml:3: the object has no <name>"),
        (xml([("a & b", robndbox(0), 0)]), "a.xml:3: not valid XML"),
        ('<!DOCTYPE a [<!ENTITY e "x">]>' + xml([("&e;", robndbox(0), 0)]), "a.xml:1: .*entities"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(AerodetError, match=message):
        read_labels(write(tmp_path / "a.xml", text))


def test_image_sets_and_both_kinds_of_dior_labels(tmp_path):
    miniatures.write_dior(tmp_path)
    miniatures.write_dior_r(tmp_path)
    for kind, first in ("oriented", [60, 70]), ("horizontal", [60, 46]):
        train, val = training_splits(tmp_path / "DIOR", kind=kind)
        assert (list(train.labels), list(val.labels)) == (["00001", "00002"], ["00003", "00004"])
        assert val.labels["00003"].corners[1, 0].tolist() == first


def test_real_rolabelimg_files_equal_their_dota_labels(real_data):
    expected = read_labels(real_data / "hit_uav" / "val")
    split = scoring_split(real_data / "formats" / "rolabelimg", ["bicycle", "car", "person"])
    assert len(split.images) == 4
    for name, objects in split.labels.items():
        assert objects.classes.tolist() == expected[name].classes.tolist()
        gaps = np.abs(objects.corners[:, :, None] - expected[name].corners[:, None]).max(-1)
        assert gaps.min(-1).max() <= 0.051  # the DOTA files have one decimal


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_labels_on_a_photo_as_stored_turn_with_it(tmp_path, orientation):
    photo, exif = Image.new("L", (200, 100)), Image.Exif()
    photo.paste(255, (10, 10, 50, 30))
    exif[274] = orientation
    photo.save(tmp_path / "a.jpg", exif=exif)
    write(tmp_path / "a.xml", xml([("ship", bndbox(10, 10, 50, 30), 0)]))
    with Image.open(tmp_path / "a.jpg") as file:
        expected = ImageOps.exif_transpose(file).point(lambda value: value > 128).getbbox()
    for labels in scoring_split(tmp_path).labels, read_labels(tmp_path):
        assert tuple(envelopes(labels["a"].corners)[0]) == expected


def test_cvat_image_sets(tmp_path):
    for split in "Train", "Validation":
        write(tmp_path / f"Annotations/{split}.xml", xml([("ship", robndbox(0), 0)]))
        miniatures.write_image(tmp_path / f"JPEGImages/{split}.png")
        write(tmp_path / f"ImageSets/Main/{split}.txt", split)
    splits = {name: list(source.read().labels) for name, source in find_splits(tmp_path).items()}
    assert splits == {"train": ["Train"], "val": ["Validation"]}
