"""The protocols, on cases worked by hand."""

import json

import numpy as np
import pytest
from pytest import approx

from aerodet.errors import AerodetError
from aerodet.evaluation.protocols import PROTOCOLS, get_protocol
from aerodet.evaluation.scoring import score
from aerodet.geometry import Objects

A, B, FAR = (50, 50, 40, 20, 30), (150, 50, 40, 20, 0), (900, 900, 40, 20, 0)


def ships(*boxes, scores=1.0, difficult=0):
    return Objects.from_boxes(boxes, "ship", scores, difficult)


def one_image(truth, found, protocol="default", classes=("ship",), **options):
    return score({"a": truth}, {"a": found}, classes, get_protocol(protocol), **options)


def squares(count, side=10):
    return [(20 * (n % 50) + 10, 20 * (n // 50) + 10, side, side, 0) for n in range(count)]


@pytest.mark.parametrize(
    ("protocol", "rule", "ap"),
    [
        ("default", "area under the curve", 5 / 6),
        ("dota-v1.0", "11-point", (6 + 5 * 2 / 3) / 11),
        ("coco", "101-point", (51 + 50 * 2 / 3) / 101),
    ],
)
def test_hit_duplicate_hit(protocol, rule, ap):
    report = one_image(ships(A, B), ships(A, A, B, scores=[0.9, 0.8, 0.7]), protocol)
    assert report.mean("ap") == approx(ap)
    assert rule in str(report)
    assert report.to_json()["ap_rule"] == rule


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_report_states_its_rules(protocol):
    report = one_image(ships(A), ships(A), protocol)
    cap = {"coco": 100, "ai-tod": 1500}.get(protocol)
    saved = json.loads(json.dumps(report.to_json(), allow_nan=False))
    assert (saved["protocol"], saved["max_detections"]) == (protocol, cap)
    assert (saved["mAP"], saved["per_class"]) == (1, {"ship": 1})
    assert f"Protocol {protocol}" in str(report)
    assert (f"at most {cap} detections" if cap else "no cap") in str(report)
    assert all(type(value) is float for value in report.metrics().values())


@pytest.mark.parametrize("upright", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_detections_at_all(protocol, upright):
    assert (
        score({"a": ships(A)}, {}, ["ship"], PROTOCOLS[protocol], upright=upright).mean("ap") == 0
    )


def test_class_without_objects_is_undefined_except_under_dota():
    truth, found = Objects.from_boxes([A, B], ["A", "B"]), Objects.from_boxes([A, FAR], ["A", "C"])
    saved = one_image(truth, found, classes="ABC").to_json()
    assert (saved["per_class"], saved["mAP"]) == ({"A": 1, "B": 0, "C": None}, 0.5)
    assert one_image(truth, found, "dota-v1.0", "ABC").mean("ap") == approx(1 / 3)


def test_difficult_objects_and_empty_scenes():
    labels = {"a": ships(A, B, difficult=[0, 1])}
    found = {"a": ships(A, B, B, scores=[0.8, 0.9, 0.85])}
    ship = score(labels, found, ["ship"], get_protocol("default")).classes["ship"]
    assert (ship.ap, ship.objects) == (1, 1)
    assert score(labels, found, ["ship"], get_protocol("dota-v1.5")).classes["ship"].objects == 2
    labels["b"], found["b"] = Objects.empty(), ships(A, scores=0.95)
    assert score(labels, found, ["ship"], get_protocol("default")).mean("ap") == 0.5


@pytest.mark.parametrize(
    ("protocol", "count", "ap"),
    [("default", 150, 1), ("coco", 150, 67 / 101), ("ai-tod", 150, 1), ("ai-tod", 1990, 76 / 101)],
)
def test_caps(protocol, count, ap):
    assert one_image(ships(*squares(count)), ships(*squares(count)), protocol).mean("ap") == approx(
        ap
    )


def test_overlap_is_the_polygons_own():
    truth, found = ships((50, 50, 40, 10, 0)), ships((65, 50, 40, 10, 0))
    assert [one_image(truth, found, iou=t).mean("ap") for t in (0.454, 0.455, 0.5)] == [1, 0, 0]


@pytest.mark.parametrize(("protocol", "ap"), [("dota-v1.0", 0), ("coco", 1), ("dior-r", 1)])
def test_iou_of_exactly_a_half(protocol, ap):
    report = one_image(ships((10, 5, 20, 10, 0)), ships((5, 5, 10, 10, 0)), protocol)
    assert report.mean("ap50") == ap


def test_ten_thresholds():
    report = one_image(ships((10, 5, 20, 10, 0)), ships((9, 5, 18, 10, 0)))  # IoU exactly 0.9
    assert (report.mean("ap"), report.mean("ap75"), report.mean("ap50_95")) == approx((1, 1, 0.8))


def test_three_of_ten_falls_short_of_the_fourth_level():
    report = one_image(ships(*squares(10)), ships(*squares(3)), "dota-v1.0")
    assert report.mean("ap") == approx(3 / 11)


def test_only_coco_gives_a_second_choice():
    truth = ships((50, 50, 40, 20, 0), (54, 50, 40, 20, 0))
    found = ships((50, 50, 40, 20, 0), (51, 50, 40, 20, 0), scores=[0.9, 0.8])
    assert [one_image(truth, found, p).mean("ap50") for p in ("default", "coco")] == [0.5, 1]


def test_dior_r_fits_rectangles_to_labels():
    truth = Objects.from_corners([0, 0, 40, 0, 26, 10, 14, 10], "ship")  # 65% of its rectangle
    found = ships((20, 5, 40, 10, 0))
    assert [one_image(truth, found, p).mean("ap75") for p in ("default", "dior-r")] == [0, 1]


@pytest.mark.parametrize(("upright", "bands"), [(False, (1, None)), (True, (None, 0.5))])
def test_size_is_that_of_the_outline_that_is_compared(upright, bands):
    thin = (100, 100, 20, 4, 45)
    found = ships(FAR, thin, scores=[0.9, 0.8])  # 8.9 px, 17 px upright; the other is 28
    saved = one_image(ships(thin), found, upright=upright).to_json()
    assert (saved["mAP"], saved["AP_tiny"], saved["AP_small"]) == (0.5, *bands)


def test_angle_error():
    report = one_image(ships((50, 50, 40, 10, 89)), ships((50, 50, 40, 10, -89)))
    assert report.classes["ship"].angle_error == approx(2)


def test_upright_compares_envelopes_and_gives_no_angle():
    truth, found = ships((100, 100, 20, 4, 45)), ships((100, 100, 17, 17, 0))
    assert one_image(truth, found).mean("ap") == 0
    report = one_image(truth, found, upright=True)
    assert (report.mean("ap50_95"), report.classes["ship"].angle_error) == (1, None)
    assert "angle" not in f"{report} {report.to_json()} {report.metrics()}"


def test_task_2_adds_a_pixel_to_each_side():
    truth, found = ships((10, 5, 20, 10, 0)), ships((5, 5, 10, 10, 0))  # 11 / 21, not 10 / 20
    report = one_image(truth, found, "dota-v1.0", upright=True)
    assert report.mean("ap") == 1
    assert "Task 2" in str(report)
    assert one_image(truth, found, upright=True).mean("ap") == 0


def test_ai_tod_bands_include_both_ends():
    small, edge, huge = (10, 10, 4, 4, 0), (50, 50, 8, 8, 0), (500, 500, 200, 200, 0)
    saved = one_image(ships(small, edge, huge), ships(edge, huge), "ai-tod", upright=True).to_json()
    bands = [saved[f"AP_{name}"] for name in ("verytiny", "tiny", "small", "medium")]
    assert bands == [approx(51 / 101), 1, None, 1]
    assert "AP_large" not in saved
    assert (saved["AR1"], saved["AR1500"]) == approx((1 / 3, 2 / 3))


def test_olrp():
    # Three objects. By falling score: IoU 0.9, a false positive, IoU 0.8, a false positive. LRP
    # after each is 2.2 / 3, 3.2 / 4, 2.6 / 4 and 3.6 / 5.
    boxes = [(10, 10, 10, 9, 0), FAR, (30, 10, 10, 8, 0), FAR, FAR]
    truth = Objects.from_boxes(squares(4), ["A", "A", "A", "B"])
    found = Objects.from_boxes(boxes, [*"AAAA", "C"], np.linspace(0.9, 0.5, 5))
    report = one_image(truth, found, "ai-tod", "ABC", upright=True)
    parts = ["oLRP", "oLRP_localisation", "oLRP_false_positive", "oLRP_false_negative"]
    rows = [[row.figure(part) for part in parts] for row in report.classes.values()]
    assert rows == [approx([0.65, 0.15, 1 / 3, 1 / 3]), [1, None, None, 1], [None] * 4]
    assert [report.mean(part) for part in parts] == approx([0.825, 0.15, 1 / 3, 2 / 3])


def test_unknown_image_is_refused():
    with pytest.raises(AerodetError, match="'b'"):
        score({"a": ships(A)}, {"b": ships(A)}, ["ship"], get_protocol("default"))
