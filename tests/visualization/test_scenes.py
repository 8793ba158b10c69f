import numpy as np
import pytest
from PIL import Image

from aerodet.formats import dota
from aerodet.formats.detections import write_detections
from aerodet.geometry import Objects
from aerodet.visualization import scenes
from aerodet.visualization.scenes import FALSE_POSITIVE, HIT, IGNORED, MISS


def at(xs, name, scores=1.0, difficult=0):
    return Objects.from_boxes([(x, 30.5, 21, 11, 0) for x in xs], name, scores, difficult)


@pytest.fixture
def draw(tmp_path, aerodet_command, monkeypatch):
    """Run `visualize` on a black image, and return the picture and its legends' texts."""
    Image.new("RGB", (200, 60)).save(tmp_path / "a.png")
    labels = at([20, 60, 100], "small-car", difficult=[0, 0, 1])
    dota.write_labels(tmp_path / "labelTxt/a.txt", labels)
    for name, found in (
        ("one", at([20, 140, 60], "Small_Car", [0.9, 0.8, 0.1])),
        ("two", at([20, 60], "small-car")),
    ):
        write_detections(tmp_path / name, [("a", found)], [found.classes[0]])
    legends, add_legend = [], scenes.add_legend
    monkeypatch.setattr(
        scenes,
        "add_legend",
        lambda image, texts: legends.append(list(texts)) or add_legend(image, texts),
    )
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        aerodet_command("visualize", "a.png", "--labels", "labelTxt", *arguments, "--out", "out")
        return np.array(Image.open("out/a.png")), legends

    return run


def assert_colours(row, expected):
    for x, colour in expected.items():
        np.testing.assert_allclose(row[x] / row[x].max(), np.divide(colour, max(colour)), atol=0.05)


def test_hits_misses_and_false_positives_are_told_apart(draw):
    picture, legends = draw("--detections", "one")
    assert_colours(picture[25], {20: HIT, 60: MISS, 100: IGNORED, 140: FALSE_POSITIVE})
    assert legends == [["ignored labels (1)", "hits (1)", "misses (1)", "false positives (1)"]]


def test_the_protocol_and_the_least_score_decide(draw):
    _, legends = draw("--detections", "one", "--protocol", "dota-v1.5", "--min-score", 0)
    assert legends == [["hits (2)", "misses (1)", "false positives (1)"]]


def test_several_detectors_stand_side_by_side_under_their_titles(draw):
    picture, legends = draw("--detections", "one", "--detections", "two")
    assert [legend[1] for legend in legends] == ["hits (1)", "hits (2)"]
    assert_colours(picture[30 + 25], {60: MISS, 208 + 60: HIT})
    assert (picture[:30, :200] != picture[:30, 208:]).any()


def test_an_image_that_the_labels_do_not_name_is_not_judged(draw, tmp_path):
    (tmp_path / "labelTxt/a.txt").rename(tmp_path / "labelTxt/b.txt")
    assert draw("--detections", "two")[1] == [["small-car (2)"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give --labels"),
        (["--figure", "anchors"], "needs --model"),
        (["--model", "m", "--figure", "matching"], "needs --labels"),
    ],
)
def test_options_that_lack_another_are_refused(aerodet_command, tmp_path, arguments, message):
    assert message in aerodet_command("visualize", "a.png", "--out", tmp_path, *arguments, status=2)
