import numpy as np
import pytest
import shapely

from aerodet.data.cutting import cut_scene
from aerodet.data.layouts import scoring_split, training_splits
from aerodet.data.mapper import TileMapper
from aerodet.data.provenance import unseen_part
from aerodet.errors import AerodetError
from aerodet.geometry import Objects
from aerodet.planning.coverage import windows_outside
from aerodet.planning.training_data import prepare
from aerodet.planning.validation import used_labels
from tests.miniatures import write_split
from tests.planning.ground import (
    by_model,
    lattice,
    write_area,
    write_polygons,
    write_raster,
    write_site,
)


def prepared(folder, area=None):
    return prepare(*training_splits(folder), area)


def test_blocks_share_out_the_labels_and_the_ground(tmp_path):
    data = prepared(write_site(tmp_path, 480, lattice(0, 0, 480, 480)))
    (train,), (val,) = data.train.images, data.val.images
    assert train.area.intersection(val.area).area == 0
    assert train.area.area + val.area.area == pytest.approx(480**2)
    counts = len(used_labels([train])), len(used_labels([val]))
    assert sum(counts) == 144 and 0.15 < counts[1] / 144 < 0.25


def test_held_out_and_unlabelled_objects_are_hidden_from_training(tmp_path):
    everything = lattice(0, 0, 640, 640, step=24)
    labels = everything[everything.boxes[:, 0] < 300]
    data = prepared(write_site(tmp_path, 640, labels, everything))
    (image,), mapper = data.train.images, TileMapper(classes=["ship"])
    seen = np.zeros((640, 640), bool)
    for tile in cut_scene(str(image.path), (640, 640), image.objects, 200, 50, "clip", image.area):
        x0, y0, x1, y1 = tile.window
        seen[y0:y1, x0:x1] |= mapper(tile)["image"][0].numpy() > 200
    trained = shapely.union_all(shapely.polygons(used_labels([image]).corners))
    y, x = np.nonzero(seen)
    held_out = shapely.union_all(shapely.polygons(used_labels(data.val.images).corners))
    assert not shapely.contains_xy(held_out.buffer(-0.1), x + 0.5, y + 0.5).any()
    assert shapely.contains_xy(trained.buffer(1), x + 0.5, y + 0.5).mean() > 0.97  # but for slivers
    assert len(x) == pytest.approx(trained.area, rel=0.03)


def test_overlapping_rasters_hold_out_the_same_ground(tmp_path):
    write_raster(tmp_path / "west.tif", 400)
    write_raster(tmp_path / "east.tif", 400, left=200)
    labels = lattice(0, 0, 600, 400)
    write_polygons(tmp_path / "labels.geojson", labels.corners, labels.classes)
    data = prepared(tmp_path)
    train, val = (
        shapely.union_all(
            [shapely.affinity.translate(i.area, 200 * (i.id == "east")) for i in s.images]
        )
        for s in (data.train, data.val)
    )
    assert train.intersection(val).area < 1 and 0.1 < val.area / (600 * 400) < 0.3


def test_held_out_scenes_have_a_fifth_of_every_class(tmp_path):
    scenes = {f"s{n}": ["ship", "ship"] for n in range(15)} | {f"c{n}": ["car"] for n in range(5)}
    data = prepared(write_split(tmp_path, scenes))
    assert sorted(used_labels(data.val.images).classes) == ["car", *["ship"] * 6]
    assert not data.train.labels.keys() & data.val.labels.keys()


def test_an_area_limits_both_splits(tmp_path):
    site = write_site(tmp_path / "site", 800, lattice(0, 0, 400, 400))
    data = prepared(site, write_area(tmp_path / "a.geojson", -50, -50, 600, 320))
    ground = shapely.union_all([image.area for image in data.train.images + data.val.images])
    assert ground.symmetric_difference(shapely.box(0, 0, 600, 320)).area < 1
    assert not data.presumed and len(used_labels(data.train.images + data.val.images)) == 80


@pytest.mark.parametrize(
    ("bounds", "message"),
    [((900, 0, 999, 99), "outside the imagery"), ((500, 500, 700, 700), "none of the 100 labels")],
)
def test_an_area_that_misses_is_refused(tmp_path, bounds, message):
    site = write_site(tmp_path / "site", 800, lattice(0, 0, 400, 400))
    with pytest.raises(AerodetError, match=message):
        prepared(site, write_area(tmp_path / "a.geojson", *bounds))


def test_two_plots_far_apart_leave_the_ground_between_unused(tmp_path):
    labels = Objects.concatenate([lattice(100, 100, 340, 340), lattice(1500, 900, 1740, 1140)])
    (image,) = prepared(write_site(tmp_path, 2000, labels)).presumed
    assert image.area.covers(shapely.box(130, 130, 310, 310))
    assert not image.area.intersects(shapely.box(400, 0, 1400, 2000))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (lattice(0, 0, 600, 200, step=200), "Too few labels: 3"),
        (lattice(100, 100, 140, 140, step=10), "All 16 labels are in one spot"),
    ],
)
def test_hopeless_labels_stop_training_before_it_starts(tmp_path, aerodet_command, labels, message):
    site = write_site(tmp_path / "site", 800, labels)
    assert message in aerodet_command("train", site, "--out", tmp_path / "run", status=1)
    assert message in aerodet_command("check", site)
    assert not (tmp_path / "run").exists()


def test_evaluation_knows_the_training_data(tmp_path, caplog):
    site = write_site(tmp_path, 800, lattice(0, 0, 400, 400))
    data = prepared(site)

    def scored():
        caplog.clear()
        return unseen_part(scoring_split(site), data.provenance, data.held_out_from).images

    assert np.array_equal(used_labels(scored()).corners, used_labels(data.val.images).corners)
    # The same raster, with labels in another place, and then with some in each.
    labels = lattice(500, 500, 700, 700)
    write_polygons(site / "labels.geojson", labels.corners, labels.classes)
    assert len(used_labels(scored())) == 25 and "training data" not in caplog.text
    labels = Objects.concatenate([labels, used_labels(data.train.images)[:7]])
    write_polygons(site / "labels.geojson", labels.corners, labels.classes)
    assert len(used_labels(scored())) == 32 and "7 of these 32 labels" in caplog.text


def test_fine_tuning_holds_out_nothing_that_the_weights_have_seen(tmp_path):
    first = prepared(write_site(tmp_path, 800, lattice(0, 0, 400, 400)))
    labels = lattice(0, 0, 800, 400)[3:]
    write_polygons(tmp_path / "labels.geojson", labels.corners, labels.classes)
    second = prepare(*training_splits(tmp_path), earlier=first.provenance)
    (seen,), (train,), (val,) = first.train.images, second.train.images, second.val.images
    assert val.area.intersection(seen.area).area < 5 and val.area.intersection(train.area).area < 1
    counts = len(used_labels([train])), len(used_labels([val]))
    assert sum(counts) == len(labels) and 0.12 < counts[1] / len(labels) < 0.28


def test_the_users_val_raster_is_limited_and_kept_out_of_training(tmp_path):
    for name, left in ("train", 0), ("val", 300):
        write_raster(tmp_path / name / "ortho.tif", 1000, left=left)
        labels = lattice(left, 0, left + 400, 400)
        write_polygons(tmp_path / name / "labels.geojson", labels.corners, labels.classes)
    data = prepared(tmp_path)
    assert data.train.images[0].area.bounds[2] == pytest.approx(300)
    assert data.val.images[0].area.area < 450**2
    assert data.with_background({"train": {}, "val": {}}).val.images[0].area is None


def test_the_survey_of_a_huge_raster_is_a_sample(tmp_path):
    data = prepared(write_site(tmp_path, 150_000, lattice(0, 0, 400, 400)))
    windows = [window for _, window in windows_outside(data.presumed, 128)]
    assert len(set(windows)) == 200 and {window.width for window in windows} == {128}


def test_a_corrected_map_is_scored_on_its_hand_drawn_plot(tmp_path, caplog):
    labels = lattice(0, 0, 800, 800)
    added = np.random.default_rng(0).random(len(labels)) < 0.2
    labels = by_model(labels, (labels.boxes[:, 0] > 240) & ~added)
    data = prepared(write_site(tmp_path, 800, labels))
    train, val = used_labels(data.train.images), used_labels(data.val.images)
    assert len(val) >= 12 and (val.scores == 1).all() and val.boxes[:, 0].max() < 320
    assert "A model drew" not in caplog.text
    assert len(train) + len(val) == len(labels)


def test_boxes_added_between_a_models_are_not_held_out_alone(tmp_path, caplog):
    labels = lattice(0, 0, 800, 800)
    labels = by_model(labels, np.random.default_rng(0).random(len(labels)) < 0.7)
    val = used_labels(prepared(write_site(tmp_path, 800, labels)).val.images)
    assert len(val) > 50 and (val.scores < 1).mean() > 0.5
    assert f"A model drew {(val.scores < 1).sum()} of the held-out" in caplog.text


@pytest.mark.parametrize(
    "new",
    [
        [lattice(400, 0, 800, 400)],
        # Each class is in one block, so none of this can be held out.
        [lattice(480, 0, 560, 120, name="a"), lattice(480, 280, 560, 400, name="b")],
    ],
)
def test_fine_tuning_says_once_what_it_holds_out(tmp_path, caplog, new):
    first = prepared(write_site(tmp_path, 800, lattice(0, 0, 400, 400)))
    labels = Objects.concatenate([lattice(0, 0, 400, 400), *new])
    write_polygons(tmp_path / "labels.geojson", labels.corners, labels.classes)
    caplog.clear()
    with caplog.at_level("INFO", "aerodet"):
        second = prepare(*training_splits(tmp_path), earlier=first.provenance)
    (message,) = [r.message for r in caplog.records if r.name == "aerodet.planning.validation"]
    assert f"never saw, with {len(used_labels(second.val.images))} of {len(labels)}" in message
