import numpy as np
import pytest

from aerodet.errors import AerodetError
from aerodet.formats import dota
from aerodet.geometry import Objects, areas
from tests.miniatures import write, write_image, write_split

BOX = "10 10 50 10 50 30 10 30"


@pytest.fixture
def read(tmp_path):
    return lambda text, classes=None: dota.read_labels(write(tmp_path / "a.txt", text), classes)


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeffimagesource:x\r\ngsd:null\r\n{BOX} ship 0\r\n",
        f"{BOX} ship",
        "10, 10, 50, 10, 50, 30, 10, 30, ship, 0",
        '"10";"10";"50";"10";"50";"30";"10";"30";"ship";"0";',
    ],
)
def test_spellings_of_one_ship(read, text):
    objects = read(text)
    assert objects.boxes.tolist() == [[30, 20, 40, 20, 0]]
    assert (objects.classes.tolist(), objects.difficult.tolist()) == (["ship"], [0])


@pytest.mark.parametrize("name", ["storage tank", "ship, small", "Boeing 747", "7", "油罐"])
def test_names_survive_writing_and_reading(tmp_path, name):
    dota.write_labels(tmp_path / "a.txt", Objects.from_boxes([[30, 20, 40, 20, 0]], name, 1, 1))
    objects = dota.read_labels(tmp_path / "a.txt")
    assert (objects.classes.tolist(), objects.difficult.tolist()) == ([name], [1])


def test_an_empty_first_cell_does_not_shift_the_name(read):
    assert read(f'"",{BOX} storage tank 0').classes.tolist() == ["storage tank"]


def test_crossed_sides_are_put_in_order(read, caplog):
    objects = read("0 0 40 20 40 0 0 20 ship 0")
    assert objects.boxes.tolist() == [[20, 10, 40, 20, 0]]
    assert areas(objects.corners).tolist() == [800]
    assert "a.txt:1: the sides cross" in caplog.text


def test_flat_boxes_are_reported_and_tiny_ones_kept(read, caplog):
    objects = read(
        "0 0 10 10 20 20 30 30 car 0\n10 10 13 10 13 11 10 11 car 0\n" + "5 " * 8 + "car 0"
    )
    np.testing.assert_allclose(objects.boxes, [[11.5, 10.5, 3, 1, 0]])
    assert [f"a.txt:{line}:" in caplog.text for line in (1, 2, 3)] == [True, False, True]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("10 10 50 30 ship", "only 5 fields"),
        ("10 10 50 10 50 30 10 nan ship 0", "'nan' is not a number"),
        (f"{BOX} ship 7", "difficulty '7'"),
        (f"{BOX} 0.9 ship 0", "more than 8 numbers"),
        ("10,5 10 50 10 50 30 10 30 ship 0", "decimal points"),
        (BOX.replace(" ", "\t") + "\t\t0", "class is empty"),
        ("0 0.2 0.5 0.4 0.2 0.43 0.28 0.23 0.58", "YOLO"),
    ],
)
def test_a_broken_line_is_named(read, line, cause):
    with pytest.raises(AerodetError, match=f"a.txt:3: .*{cause}"):
        read(f"{BOX} ship 0\n\n{line}\n")


def test_known_classes_match_without_case_hyphens_or_spaces(read):
    classes = ["storage-tank", "Storage tank", "ship"]
    assert read(f"{BOX} SHIP\n{BOX} Storage tank", classes).classes.tolist() == classes[:0:-1]
    with pytest.raises(AerodetError, match=r"a.txt:1: .*'storage-tank' or 'Storage tank'"):
        read(f"{BOX} storagetank", classes)


def test_a_class_outside_the_list_stops_before_training(tmp_path):
    from aerodet.data.catalog import load_dataset, register_dota

    register_dota("only_ships", write_split(tmp_path, {"a": ["ship", "boat"]}), "ship")
    with pytest.raises(AerodetError, match=r"a.txt:2: unknown class 'boat'.* are: ship\."):
        load_dataset("only_ships")


def test_a_split_needs_images_but_not_labels(tmp_path):
    write_image(tmp_path / "images" / "a.png")
    assert [len(image.objects) for image in dota.read_split(tmp_path).images] == [0]
    write(tmp_path / "labelTxt" / "b.txt", f"{BOX} ship")
    with pytest.raises(AerodetError, match=r"b.txt: the image 'b' is missing"):
        dota.read_split(tmp_path)
