import colorsys

import numpy as np
import torch
from detectron2.data import Metadata
from detectron2.structures import Instances, RotatedBoxes

from aerodet.geometry import Objects
from aerodet.visualization.drawing import add_legend, draw_objects, palette
from aerodet.visualization.scenes import MISS
from aerodet.visualization.visualizer import Visualizer

BOX, BLACK = (100, 50, 40, 20, 30), np.zeros((100, 200, 3), np.uint8)


def assert_outline(picture):
    assert picture.shape == BLACK.shape
    spots = [(112, 31), (88, 68), (112, 69), (100, 50)]
    assert [bool(picture[y, x].any()) for x, y in spots] == [True, True, False, False]


def test_the_outline_turns_the_right_way_and_the_image_is_untouched():
    assert_outline(draw_objects(BLACK, Objects.from_boxes([BOX], "ship"), palette(["ship"])))
    assert not BLACK.any()


def test_the_detectron2_visualizer_draws_the_same():
    found = Instances(
        (100, 200),
        pred_boxes=RotatedBoxes(torch.tensor([BOX])),
        scores=torch.tensor([0.9]),
        pred_classes=torch.tensor([0]),
    )
    visualizer = Visualizer(BLACK, Metadata(thing_classes=["ship"]))
    assert_outline(visualizer.draw_instance_predictions(found).get_image())


def test_the_legend_hides_nothing_and_wraps():
    colours = palette([f"class {number}" for number in range(20)])
    picture = add_legend(BLACK, colours)
    np.testing.assert_array_equal(picture[:100], BLACK)
    assert len(set(colours.values())) == 20
    assert all((picture[100:] == colour).all(-1).any() for colour in colours.values())


def test_no_class_has_the_yellow_of_a_miss():
    hues = [colorsys.rgb_to_hsv(*rgb)[0] for rgb in palette(list(map(str, range(99)))).values()]
    assert np.abs(np.subtract(hues, colorsys.rgb_to_hsv(*MISS)[0])).min() > 30 / 360
