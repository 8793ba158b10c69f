"""The DOTA devkit's rules on cases worked by hand. `test_against_devkit` needs the real data."""

import pytest
from pytest import approx

from aerodet.evaluation.protocols import get_protocol
from aerodet.evaluation.scoring import score
from aerodet.geometry import Objects


def bars(*starts, scores=1.0, difficult=0):
    """Boxes of 20 x 10 px. Two that start d apart have the IoU (20 - d) / (20 + d)."""
    return Objects.from_boxes([(x + 10, 5, 20, 10, 0) for x in starts], "ship", scores, difficult)


def ap(labels, detections):
    return score(labels, detections, ["ship"], get_protocol("dota-v1.0")).mean("ap")


@pytest.mark.parametrize(("hits", "levels"), [(3, 3), (4, 5), (6, 6), (7, 7), (8, 9), (9, 10)])
def test_the_recall_levels_are_multiples_of_the_double_nearest_a_tenth(hits, levels):
    starts = range(0, 300, 30)
    assert ap({"a": bars(*starts)}, {"a": bars(*starts[:hits])}) == approx(levels / 11)


def test_detections_are_ranked_across_images():
    # A hit, a false positive and a hit: precision 1 up to recall 0.5, then 2/3.
    detections = {"a": bars(0, scores=0.7), "b": bars(0, 90, scores=[0.9, 0.8])}
    assert ap({"a": bars(0), "b": bars(0)}, detections) == approx((6 + 5 * 2 / 3) / 11)


@pytest.mark.parametrize(("start", "expected"), [(3, 0), (1, 1)])
def test_a_nearer_difficult_object_absorbs_a_detection(start, expected):
    assert ap({"a": bars(0, 4, difficult=[0, 1])}, {"a": bars(start)}) == approx(expected)


@pytest.mark.parametrize(("order", "expected"), [((0, 4), 6 / 11), ((4, 0), 1)])
def test_the_first_label_wins_a_tie(order, expected):
    assert ap({"a": bars(*order)}, {"a": bars(2, 0, scores=[0.9, 0.8])}) == approx(expected)


def test_a_label_is_its_quadrilateral_in_either_winding():
    trapezium = [(0, 0), (20, 0), (11, 10), (9, 10)]  # IoU 0.55 at 0, and 0.45 at 5
    for corners in trapezium, trapezium[::-1]:
        labels = {"a": Objects.from_corners([corners], "ship")}
        assert [ap(labels, {"a": bars(x)}) for x in (0, 5)] == approx([1, 0])


def test_patches_are_merged_by_class_above_an_iou_of_a_tenth(aerodet_command, tmp_path):
    def line(patch, confidence, x):
        return f"P1__1__{patch}___0 {confidence} {x} 0 {x + 20} 0 {x + 20} 10 {x} 10\n"

    # In the scene these start at 900, 916 (IoU 0.11 with the first) and 883 (IoU 0.08).
    (patches := tmp_path / "patches").mkdir()
    ships = line(0, 0.9, 900) + line(824, 0.8, 92) + line(824, 0.7, 59)
    (patches / "Task1_ship.txt").write_text(ships)
    (patches / "Task1_harbor.txt").write_text(line(824, 0.6, 76))
    aerodet_command("merge", patches, "--names", "devkit", "--out", tmp_path / "merged")
    rows = {
        name: [
            row.split() for row in (tmp_path / f"merged/Task1_{name}.txt").read_text().splitlines()
        ]
        for name in ("ship", "harbor")
    }
    starts = {name: [min(map(float, row[2::2])) for row in own] for name, own in rows.items()}
    assert starts == {"ship": [900, 883], "harbor": [900]}
