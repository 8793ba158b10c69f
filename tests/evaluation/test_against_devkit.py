"""A third party's detections on DOTA's validation set, against the devkit's figures for them."""

import json

import numpy as np
import pytest
from pytest import approx

from aerodet.data.layouts import read_labels
from aerodet.evaluation.protocols import get_protocol
from aerodet.evaluation.scoring import score
from aerodet.formats.detections import read_detections


@pytest.fixture(scope="module")
def dota(real_data):
    folder = real_data / "dota"
    expected = json.loads((folder / "detections/expected.json").read_text())
    found = read_detections(folder / "detections/scenes").images
    return read_labels(folder / "val_labels"), found, expected


@pytest.mark.parametrize(
    ("protocol", "key"),
    [("dota-v1.0", "scenes_ap50_11_point"), ("default", "scenes_ap50_all_points")],
)
def test_ap50(dota, protocol, key):
    labels, found, expected = dota
    saved = score(labels, found, list(expected[key]["per_class"]), get_protocol(protocol)).to_json()
    assert saved["per_class"] == approx(expected[key]["per_class"], abs=1e-6)
    assert saved["mAP"] == approx(expected[key]["mAP"], abs=1e-6)


def test_ap75_differs_by_one_ship_whose_iou_is_the_threshold(dota):
    """Its IoU is 398.4 / 531.2 = 0.75, a miss. The devkit's rounding adds 3e-13, a hit."""
    labels, found, expected = dota
    wanted = expected["scenes_ap75_11_point"]

    def figures(detections):
        rules = get_protocol("dota-v1.0")
        return score(labels, detections, list(wanted["per_class"]), rules, 0.75).to_json()

    ours = figures(found)["per_class"]
    assert [n for n, ap in wanted["per_class"].items() if abs(ours[n] - ap) > 1e-6] == ["ship"]

    box = [[561, 2343.8], [561, 2380.2], [547, 2380.2], [547, 2343.8]]
    [image] = [n for n, part in found.items() if (part.corners == box).all((1, 2)).any()]
    corners = found[image].corners.copy()
    corners[(corners == box).all((1, 2))] += np.array([0, 1e-6])
    nudged = figures(found | {image: found[image].with_corners(corners)})
    assert nudged["per_class"] == approx(wanted["per_class"], abs=1e-6)
    assert nudged["mAP"] == approx(wanted["mAP"], abs=1e-6)


def test_merged_patches(dota, real_data, aerodet_command, tmp_path):
    wanted, folder = dota[2]["patches_merged_ap50_11_point"], real_data / "dota"
    merged, result = tmp_path / "merged", tmp_path / "score.json"
    aerodet_command("merge", folder / "detections/patches", "--names", "devkit", "--out", merged)
    kept = {path.stem[6:]: len(path.read_text().splitlines()) for path in merged.iterdir()}
    assert kept == wanted["kept"]
    assert sum(kept.values()) == 53_245
    options = "--protocol", "dota-v1.0", "--json", result
    aerodet_command("score", folder / "val_labels", merged, *options)
    saved = json.loads(result.read_text())
    assert saved["per_class"] == approx(wanted["per_class"] | {"small-vehicle": 0}, abs=1e-6)
    assert saved["mAP"] == approx(0.519381, abs=1e-6)
