import shutil

from aerodet.data.check_report import Tiling
from aerodet.data.checking import check
from tests import miniatures
from tests.miniatures import write, write_image, write_split


def line(x, y, width, height, name="ship"):
    return f"{x} {y} {x + width} {y} {x + width} {y + height} {x} {y + height} {name} 0\n"


def assert_reported(messages, *parts):
    assert len(messages) == len(parts), messages
    for part in parts:
        assert any(part in message for message in messages), (part, messages)


def test_every_problem_is_reported_by_file_and_line(tmp_path):
    write_split(tmp_path, {name: ["ship"] for name in "abcd"})
    good, flat, outside, half = (
        line(1, 1, 9, 9),
        line(5, 5, 0, 0),
        line(300, 5, 9, 9),
        line(195, 5, 10, 9),
    )
    write(tmp_path / "labelTxt" / "a.txt", f"1 2 3\n{good}x{good}{flat}{outside}{half}{good}")
    write(tmp_path / "labelTxt" / "b.txt", good.encode("utf-16"))
    write(tmp_path / "images" / "c.png", "not a picture")
    (tmp_path / "images" / "d.png").rename(tmp_path / "images" / "e.png")
    found = check(tmp_path).summary
    assert_reported(
        found["errors"],
        *("a.txt:1: only 3", "a.txt:3: 'x1'", "b.txt:1: not UTF-8"),
        *("c.png: cannot be read", "d.txt: the image 'd' is missing"),
    )
    assert_reported(
        found["warnings"],
        *("a.txt:4: the box has no area", "a.txt:5: the whole box", "a.txt:6: 50% of the box"),
        *("a.txt:7: repeats", "1 of 4 images have no label file"),
    )
    assert found["images_without_labels"] == [str(tmp_path / "images" / "e.png")]


def test_sizes_and_tiles(tmp_path):
    write_image(tmp_path / "images" / "a.png")
    # The tiles start at x = 0, 80 and 100.
    small = "".join(line(x, 5, 4, 4, "007") for x in (5, 110, 120, 185))
    write(tmp_path / "labelTxt" / "a.txt", small + line(130, 50, 40, 10))
    found = check(tmp_path, Tiling(100, 20, 3))
    assert found.summary["classes"] == {"007": 4, "ship": 1}
    assert found.summary["median_size_per_class"] == {"007": 4, "ship": 20}
    assert list(found.summary["size_bands"].values()) == [4, 0, 1, 0, 0]
    assert (found.fullest[0], found.summary["longer_than_overlap"]) == (4, 1)
    assert_reported(found.messages("warning"), "4 objects, but the model has only 3 queries")
    assert "\n007 " in str(found)


def test_leaks_between_splits(tmp_path):
    write_split(tmp_path / "train", {"a": ["ship"], "P1__1024__0___0": ["ship"]})
    write_split(tmp_path / "val", {"copy": ["ship"], "P1__1024__824___0": ["ship"]})
    shutil.copy(tmp_path / "train/images/a.png", tmp_path / "val/images/copy.png")
    assert_reported(
        check(tmp_path).messages("warning"),
        "copy.png: the same image in train and val",
        "824___0.png: parts of one scene in train and val",
    )


def test_every_unknown_class_of_a_benchmark(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    miniatures.write_split(tmp_path / "DOTA" / "val", {"a": ["boat", "boat"], "b": ["Plane"]})
    found = check("dota_v1_val").summary
    assert_reported(found["errors"], "a.txt:1: unknown class", "a.txt:2: unknown class")
    assert (found["objects"], found["classes"]["plane"]) == (1, 1)


def test_the_default_tiling_is_igoformers():
    from aerodet.api import get_config

    cfg = get_config("igoformer")
    assert Tiling() == Tiling(cfg.TILES.SIZE, cfg.TILES.OVERLAP, cfg.MODEL.NUM_QUERIES)
