"""`aerodet score` on COCO files, against pycocotools on the same files."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pytest import approx

from aerodet.data.layouts import read_labels
from aerodet.formats.detections import read_detections
from aerodet.geometry import areas, envelopes

RULES = {
    "coco": ([1, 10, 100], {"small": (0, 32), "medium": (32, 96), "large": (96, 1e5)}),
    "ai-tod": (
        [1, 100, 1500],
        {"verytiny": (0, 8), "tiny": (8, 16), "small": (16, 32), "medium": (32, 1e5)},
    ),
}


def reference(labels, results, protocol):
    """Return pycocotools' figures per class, under the keys of aerodet's JSON."""
    caps, bands = RULES[protocol]
    truth = COCO(labels)
    run = COCOeval(truth, truth.loadRes(str(results)), "bbox")
    run.params.maxDets, run.params.areaRngLbl = caps, ["all", *bands]
    run.params.areaRng = [[low**2, high**2] for low, high in [(0, 1e5), *bands.values()]]
    run.evaluate()
    run.accumulate()
    precision, recall = run.eval["precision"][..., -1].mean(1), run.eval["recall"].mean(0)
    columns = {
        "per_class": precision[..., 0].mean(0),
        "per_class_AP50": precision[0, :, 0],
        "per_class_AP75": precision[5, :, 0],
        **{f"per_class_AR{cap}": recall[:, 0, n] for n, cap in enumerate(caps)},
    }
    for n, band in enumerate(bands, 1):
        columns[f"per_class_AP_{band}"] = precision[..., n].mean(0)
        columns[f"per_class_AR_{band}"] = recall[:, n, -1]
    names = [truth.cats[number]["name"] for number in run.params.catIds]
    return {
        key: {name: None if value < 0 else value for name, value in zip(names, column, strict=True)}
        for key, column in columns.items()
    }


@pytest.fixture
def compare(aerodet_command, tmp_path):
    def run(images, categories, annotations, detections, protocol):
        labels, results, out = (tmp_path / f"{name}.json" for name in ("labels", "found", "score"))
        content = {
            "info": {},
            "images": [
                {"id": n, "file_name": f"{name}.png", "width": 9000, "height": 9000}
                for name, n in images.items()
            ],
            "categories": [{"id": n, "name": name} for name, n in categories.items()],
            "annotations": [entry | {"id": n} for n, entry in enumerate(annotations, 1)],
        }
        labels.write_text(json.dumps(content))
        results.write_text(json.dumps(detections))
        aerodet_command("score", labels, results, "--protocol", protocol, "--json", out)
        saved = json.loads(out.read_text())
        for key, column in reference(labels, results, protocol).items():
            assert saved[key] == approx(column, abs=1e-9), key
        assert saved["boxes"] == "upright"
        assert 0.01 < saved["mAP"] < 0.9

    return run


@pytest.mark.parametrize("protocol", RULES)
def test_piles_with_ties_crowds_and_mask_areas(compare, protocol):
    rng = np.random.default_rng(0)
    images, categories = {"a": 9, "b": 2, "c": 5}, {"ship": 7, "car": 3, "unseen": 4}
    annotations, detections = [], []
    for _ in range(200):
        ids = {"image_id": int(rng.choice([9, 2, 5])), "category_id": int(rng.choice([7, 3]))}
        box = np.r_[rng.integers(4, 16, 2) * 2, rng.choice([8, 12, 16, 32, 100]).repeat(2)]
        area = float(box[2] * box[3] * rng.choice([1, 0.7]))
        crowd = int(rng.random() < 0.03)
        annotations.append(ids | {"bbox": box.tolist(), "area": area, "iscrowd": crowd})
        for _ in range(4):
            moved = (box + rng.integers(-2, 3, 4)).tolist()
            detections.append(ids | {"bbox": moved, "score": round(rng.random(), 1)})
    compare(images, categories, annotations, detections, protocol)


def test_real_detections(compare, real_data):
    labels = read_labels(real_data / "dota/val_labels")
    found = read_detections(real_data / "dota/detections/scenes").images
    images = {name: n for n, name in enumerate(list(labels)[::12], 1)}
    classes = sorted({name for part in labels.values() for name in part.classes.tolist()})
    categories = {name: n for n, name in enumerate(classes, 1)}

    def entries(source):
        for image, number in images.items():
            part = source[image]
            columns = envelopes(part.corners), areas(part.corners), part.scores, part.difficult
            for name, (x0, y0, x1, y1), area, score, difficult in zip(
                part.classes, *(column.tolist() for column in columns), strict=True
            ):
                box = [x0, y0, round(x1 - x0, 1), round(y1 - y0, 1)]
                ids = {"image_id": number, "category_id": categories[name]}
                yield ids | {"bbox": box, "area": area, "score": score, "iscrowd": difficult}

    compare(images, categories, list(entries(labels)), list(entries(found)), "coco")
