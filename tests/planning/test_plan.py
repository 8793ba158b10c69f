import json

import numpy as np
import pytest

from aerodet import api
from aerodet.config import set_key
from aerodet.planning.measurements import Measurements
from aerodet.planning.plan import MODELS, make_plan
from tests.planning.ground import lattice, write_site


def measured(objects, side=2000, images=1, georeferenced=True):
    boxes, owners = np.tile(objects.boxes, (images, 1)), np.arange(images).repeat(len(objects))
    extents = np.full((images, 2), side)
    return Measurements(boxes, owners, extents, extents.prod(1), georeferenced)


def planned(objects, model="igoformer-small", given=None, **more):
    return make_plan(model, measured(objects, **more), None, given or {}).settings


@pytest.mark.parametrize("model", MODELS)
def test_a_plan_starts_from_its_models_config_and_fits_it(model):
    cfg, own = api.get_config(model), MODELS[model]
    assert (
        own.tile,
        own.queries,
        own.batch,
    ) == (cfg.TILES.SIZE, cfg.MODEL.NUM_QUERIES, cfg.SOLVER.IMS_PER_BATCH)
    for key, value in planned(lattice(0, 0, 400, 400), model).items():
        set_key(cfg, key, value)
    assert 0 < cfg.TILES.OVERLAP < cfg.TILES.SIZE / 2


@pytest.mark.parametrize("length", [5, 12, 30, 100, 400, 1500])
def test_objects_reach_the_model_at_a_size_that_it_can_learn(length):
    objects = lattice(0, 0, 20 * length, 20 * length, 2 * length, (length, length / 2))
    keys = planned(objects, side=20 * length)
    seen = length * keys["INPUT.SCALE"]
    assert 11 < seen < 60 and seen < keys["TILES.OVERLAP"]


def test_crowded_tiles_get_more_queries_than_objects():
    keys = planned(lattice(0, 0, 800, 800, 25, (22, 12)), side=800)
    assert keys["MODEL.NUM_QUERIES"] > (keys["TILES.SIZE"] / keys["INPUT.SCALE"] / 25) ** 2


def test_prediction_tiles_grow_as_far_as_the_queries_allow():
    def sizes(objects, *arguments, **more):
        keys = planned(objects, *arguments, **more)
        return keys.get("TEST.QUERY_TILE", 0), keys.get("TEST.MAX_TILE", 0)

    sparse = lattice(0, 0, 600, 600, 150, (30, 15))
    assert sizes(sparse) == sizes(sparse, "igoformer-nano") == (256, 512)
    assert sizes(lattice(0, 0, 800, 800, 25, (22, 12)), side=800)[1] in range(288, 512)
    assert sizes(sparse, given={"TILES.SIZE": 256}) == sizes(sparse, "qodetr-small") == (0, 0)


def test_rotation_follows_the_labels():
    random = lattice(0, 0, 600, 600)
    boxes = random.boxes
    boxes[:, 4] = 90 + boxes[:, 4] / 10
    standing = type(random).from_boxes(boxes, "person")
    assert planned(random, georeferenced=False)["INPUT.TURNS"] == "any"
    assert planned(standing, georeferenced=False)["INPUT.TURNS"] == "none"
    assert planned(standing)["INPUT.TURNS"] == "any"
    assert planned(random, "qodetr-small")["INPUT.TURNS"] == "quarter"
    for length, turns in (22, "round"), (40, "quarter"):
        upright = type(random).from_boxes(boxes * [1, 1, 0, 0, 0] + [0, 0, length, 20, 0], "tree")
        assert planned(upright, "qodetr-small")["INPUT.TURNS"] == turns


def test_many_labels_keep_the_models_own_recipe():
    keys = planned(lattice(0, 0, 600, 600, 150, (30, 15)), side=600, images=1000)
    assert (keys["TILES.SIZE"], keys["SOLVER.MAX_ITER"]) == (640, 12 * 1000 / 4)
    assert "INPUT.TURNS" not in keys


def test_the_users_settings_win_and_the_rest_follows_them():
    given = {"INPUT.SCALE": 4.0, "TILES.SIZE": 512, "SOLVER.MAX_ITER": 7}
    keys = planned(lattice(0, 0, 400, 400), given=given)
    assert not keys.keys() & given.keys() and keys["TILES.OVERLAP"] > 4 * 20


def test_labels_in_the_corner_of_a_huge_raster_cost_what_they_do_on_a_small_one(
    tmp_path, aerodet_command
):
    plans = []
    for size in 700, 40_000:
        site = write_site(tmp_path / str(size), size, lattice(0, 0, 680, 680))
        file = tmp_path / f"{size}.json"
        assert "steps" in aerodet_command("check", site, "--device", "cpu", "--json", file)
        plans.append(json.loads(file.read_text())["plan"])
    assert plans[1]["minutes"] == pytest.approx(plans[0]["minutes"], rel=0.1)
