import json

import numpy as np
import pytest
import shapely
from shapely import affinity

from aerodet.data.layouts import read_labels
from aerodet.formats import masks
from aerodet.formats.outlines import are_upright
from aerodet.geometry.boxes import envelopes
from tests.miniatures import write


def blob(rng, aspect):
    angles = np.linspace(0, 2 * np.pi, 14, endpoint=False)
    radii = rng.uniform(9, 11, (14, 1)) * [aspect, 1]
    shape = shapely.Polygon(50 + radii * np.column_stack([np.cos(angles), np.sin(angles)]))
    return affinity.rotate(shape, rng.uniform(10, 80))


def read(folder, shapes, classes):
    """Each shape is on an image of its own, so that a class has to be judged over all of them."""
    annotations = [
        {"image_id": n, "category_id": name, "segmentation": [np.ravel(s.exterior.coords).tolist()]}
        for n, (s, name) in enumerate(zip(shapes, classes, strict=True))
    ]
    document = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(len(shapes))],
        "categories": [{"id": name, "name": name} for name in set(classes)],
        "annotations": annotations,
    }
    labels = read_labels(write(folder / "a.json", json.dumps(document)))
    return np.concatenate([objects.corners for objects in labels.values()])


def test_crowns_are_upright_and_ships_are_not(tmp_path):
    rng = np.random.default_rng(0)
    crowns = [blob(rng, aspect) for aspect in [*rng.uniform(1, 1.4, 17), 1.9, 2.2, 3]]
    ships = [blob(rng, 3.5) for _ in range(5)]
    houses = [affinity.rotate(shapely.box(9, 9, 29, 30).segmentize(8), a) for a in (20, 45, 70)]
    corners = read(tmp_path, crowns + ships + houses, ["tree"] * 20 + ["ship"] * 5 + ["house"] * 3)
    assert are_upright(corners).tolist() == [True] * 20 + [False] * 8
    np.testing.assert_allclose(envelopes(corners[:20]), shapely.bounds(crowns))


def test_one_class_of_tanks_and_ships_is_judged_by_object(tmp_path):
    rng = np.random.default_rng(1)
    shapes = [shapely.Point(50, 50).buffer(9)] * 6 + [blob(rng, 4) for _ in range(4)]
    assert are_upright(read(tmp_path, shapes, ["x"] * 10)).tolist() == [True] * 6 + [False] * 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_masks_agree_with_pycocotools():
    from pycocotools.mask import encode

    rng = np.random.default_rng(0)
    for share in [0.01, 0.05, 0.5, 0.99] * 5:
        mask = rng.random((37, 23)) < share
        mask[:, 4] |= share == 0.05  # a run that spans columns
        counts = encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
        y, x = mask.nonzero()
        expected = shapely.multipolygons(shapely.box(y, x, y + 1, x + 1)).convex_hull
        assert shapely.Polygon(masks.hull(masks.unpacked(counts), 37)).equals(expected)
