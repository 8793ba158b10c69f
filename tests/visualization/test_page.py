import base64
import io
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from aerodet.evaluation.protocols import PROTOCOLS
from aerodet.evaluation.scoring import score
from aerodet.formats.patches import Patch
from aerodet.geometry import Objects
from aerodet.visualization.page import write_report

ODD = ['<b>&"x', "$x_1$", r"$\frac$"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, name, attributes):
        self.tags.append(name)
        self.links += [value for key, value in attributes if key.endswith(("src", "href"))]

    def handle_data(self, data):
        if data.strip():
            self.texts.append((self.tags[-1], data))

    def within(self, name):
        return [text for tag, text in self.texts if tag == name]

    def crops(self):
        encoded = [link.split(",")[1] for link in self.links if link.startswith("data:")]
        return [np.array(Image.open(io.BytesIO(base64.b64decode(data)))) for data in encoded]


def row_of(classes, scores=1.0, y=30):
    return Objects.from_boxes(
        [(30 * n + 20, y, 20, 10, 0) for n in range(len(classes))], classes, scores
    )


def test_odd_names_stay_text_and_nothing_is_fetched(tmp_path):
    Image.new("RGB", (120, 90)).save(tmp_path / "a.png")
    found = Objects.concatenate([row_of(ODD[:2], 0.5), row_of(ODD[:1], 0.9, y=70)])
    report = score({ODD[0]: row_of(ODD)}, {ODD[0]: found}, ODD, PROTOCOLS["default"])
    report = report.with_files([(tmp_path / "a.png", Patch(ODD[0], 0, 0))])
    page = Page(write_report(report, tmp_path, ODD[0]))
    assert set(ODD) <= set(page.within("td")) & set(page.within("text")) & set(page.within("span"))
    assert ODD[0] in page.within("h1")
    assert f"{ODD[0]} at 80, 30" in page.within("small")
    assert page.tags.count("b") == 4  # the mAP, the threshold and two captions
    assert "script" not in page.tags
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert len(page.crops()) == 2


@pytest.mark.parametrize(
    ("protocol", "classes", "found"), [("ai-tod", 1, 1), ("dota-v1.0", 20, 7), ("coco", 2, 0)]
)
def test_the_page_has_the_reports_table(tmp_path, protocol, classes, found):
    names = [f"class {number}" for number in range(classes)]
    labels, detections = {"a": row_of(names)}, {"a": row_of(names[:found], 0.4)}
    report = score(labels, detections, names, PROTOCOLS[protocol], upright=classes == 1)
    page = Page(write_report(report, tmp_path))
    cells = [cell for row in report.table()[1:] for cell in row if cell]
    assert page.within("td")[: len(cells)] == cells
    assert ("--min-score 0.40" in page.within("b")) == bool(found)


def test_the_printed_threshold_keeps_the_same_detections(tmp_path):
    found = row_of(["a", "a"], [0.45678, 0.45612])
    report = score({"x": row_of(["a"])}, {"x": found}, ["a"], PROTOCOLS["default"])
    assert "--min-score 0.4567" in Page(write_report(report, tmp_path)).within("b")


@pytest.mark.parametrize("patch", [Patch("x", 0, 0), Patch("x", 100, 20), Patch("x", 60, 0, 2.0)])
def test_a_crop_is_centred_on_its_object(tmp_path, patch):
    pixels = np.zeros((200, 300, 3), np.uint8)
    x, y = round(150 * patch.zoom - patch.x), round(60 * patch.zoom - patch.y)
    pixels[y - 2 : y + 2, x - 2 : x + 2, 2] = 255
    Image.fromarray(pixels).save(tmp_path / "near.png")
    labels = {"x": Objects.from_boxes([(150, 60, 20, 20, 0)], "a")}
    files = [(tmp_path / "far.png", Patch("x", 400, 0)), (tmp_path / "near.png", patch)]
    report = score(labels, {}, ["a"], PROTOCOLS["default"]).with_files(files)
    (crop,) = Page(write_report(report, tmp_path)).crops()
    blue = np.argwhere((crop[..., 2] > 128) & (crop[..., 0] < 60))
    np.testing.assert_allclose(blue.mean(0) + 0.5, len(crop) / 2, atol=0.6)


def test_a_broken_image_costs_only_its_crop(tmp_path, caplog):
    (tmp_path / "x.png").write_text("no image")
    report = score({"x": row_of(["a"])}, {}, ["a"], PROTOCOLS["default"])
    path = write_report(report.with_files([(tmp_path / "x.png", Patch("x", 0, 0))]), tmp_path)
    assert "The image cannot be read." in path.read_text()
    assert "x.png" in caplog.text


def test_score_and_visualize_need_no_torch(scenes, tmp_path):
    (tmp_path / "Task1_boat.txt").write_text("scene000 0.9 1 1 9 1 9 5 1 5\n")
    val, found, out = (str(path) for path in (scenes / "val", tmp_path, tmp_path / "out"))
    commands = [
        ["score", val, found, "--report", out],
        ["visualize", f"{val}/images", "--labels", val, "--detections", found, "--out", out],
    ]
    code = (
        "import sys; from aerodet.cli import main\n"
        f"for command in {commands!r}: main(command, standalone_mode=False)\n"
        "assert not {'torch', 'detectron2', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert "scene000 at 5, 3" in (tmp_path / "out/report.html").read_text()
