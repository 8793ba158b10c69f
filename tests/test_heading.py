"""Fronts, from labels through training and prediction to every output and back.

The boats here are red, and grow greener towards the bow, so that any piece shows where it heads.
"""

import json
from dataclasses import replace

import cv2
import numpy as np
import pyogrio.raw
import pytest
import shapely
import torch
from detectron2.utils.events import EventStorage
from pytest import approx
from rasterio import Affine

from aerodet import api
from aerodet.data.cutting import cut_scene
from aerodet.data.generated import write_scenes
from aerodet.data.layouts import scoring_split
from aerodet.data.mapper import TileMapper
from aerodet.engine.devices import model_from_file
from aerodet.engine.model_file import ModelFile, save_model
from aerodet.errors import AerodetError
from aerodet.evaluation.protocols import PROTOCOLS
from aerodet.evaluation.scoring import score
from aerodet.formats import dota
from aerodet.formats.choices import LabelOptions
from aerodet.formats.registry import WRITTEN_FORMATS
from aerodet.geometry import Objects, boxes_to_corners
from aerodet.inference.backend import Backend, RawDetections
from aerodet.inference.predictor import Predictor
from aerodet.inference.settings import Settings
from aerodet.inference.tta import fuse
from aerodet.ops.pyramid import Pyramid
from aerodet.visualization.drawing import draw_objects
from igoformer.heading import HeadingHead
from tests.models import sample, tiny_config, tiny_model, tiny_settings
from tests.oracles import assert_same_boxes
from tests.rasters import at, write_raster

# x, y, width, length, and the heading in degrees clockwise from the top. The last is a wide one.
BOATS = np.array(
    [
        [40, 40, 12, 44, 60],
        [120, 45, 12, 44, 240],
        [45, 115, 14, 50, 170],
        [115, 120, 40, 22, 305.0],
    ]
)
WITH_FRONTS = LabelOptions(heading=True)


def gap(a, b):
    return np.abs(np.angle(np.exp(1j * np.radians(np.subtract(a, b))), deg=True))


def labels(boats=BOATS):
    return Objects.from_boxes(boats * [1, 1, 1, 1, -1], "boat")


def paint(boats=BOATS, size=(160, 160)):
    image, (ys, xs) = np.full((*size, 3), 20, np.uint8), np.indices(size) + 0.5
    for x, y, width, length, heading in boats:
        sin, cos = np.sin(np.radians(heading)), np.cos(np.radians(heading))
        ahead, aside = (xs - x) * sin - (ys - y) * cos, (xs - x) * cos + (ys - y) * sin
        inside = (np.abs(ahead) < length / 2) & (np.abs(aside) < width / 2)
        image[inside, 0], image[inside, 1] = 250, 140 + 200 * ahead[inside] / length
    return image


def uphill(image, mask):
    """The heading in which green grows."""
    ys, xs = np.nonzero(mask)
    east, south, _ = np.linalg.lstsq(np.c_[xs, ys, xs * 0 + 1], image[ys, xs, 1] * 1.0)[0]
    return np.degrees(np.arctan2(east, -south))


class Lookout(Backend):
    """Boxes the boats as a model with headings does. It fails once `batches` are used up."""

    batches = np.inf

    def start(self, tiles):
        self.batches -= 1
        if self.batches < 0:
            raise KeyboardInterrupt
        return lambda: [self.detect(tile) for tile in tiles]

    def identity(self):
        return {}

    def detect(self, tile):
        count, regions = cv2.connectedComponents((tile[..., 0] > 135).astype(np.uint8))
        boxes = []
        for mask in (regions == number for number in range(1, count)):
            core = mask & (tile[..., 0] > 245)
            if core.sum() > 60:
                turn = np.exp(1j * np.radians(heading := uphill(tile, core)))
                points = (np.argwhere(mask) + 0.5) @ [1j, 1] / turn
                low, high = (complex(f(points.real), f(points.imag)) for f in (np.min, np.max))
                centre, sides = (low + high) / 2 * turn, high - low
                boxes.append([centre.real, centre.imag, sides.real, sides.imag, -heading])
        scores, classes = np.full(len(boxes), 0.9), np.zeros(len(boxes), int)
        return RawDetections(np.reshape(boxes, (-1, 5)), scores, classes)


def lookout(**settings):
    return Predictor(Lookout(), Settings(**{"heading": True} | settings), ["boat"])


def assert_headings(objects, boats=BOATS, tolerance=3):
    assert len(objects) == len(boats)
    nearest = np.linalg.norm(objects.corners.mean(1) - boats[:, None, :2], axis=2).argmin(1)
    assert gap(objects.headings[nearest], boats[:, 4]).max() < tolerance


def read_map(path):
    meta, _, shapes, columns = pyogrio.raw.read(path)
    table = dict(zip(meta["fields"], columns, strict=True))
    return shapely.from_wkb(shapes), table["heading"].astype(float)


def read_back(folder, options=WITH_FRONTS):
    (image,) = scoring_split(folder, options=options).images
    return image.objects


def test_headings_by_hand():
    east = [[9, 0], [9, 2], [0, 2], [0, 0]]
    south_other_winding = [[0, 9], [2, 9], [2, 0], [0, 0]]
    objects = Objects.from_corners([east, south_other_winding], "a")
    assert np.isnan(objects.headings).all()
    assert objects.with_fronts().headings == approx([90, 180])


@pytest.mark.parametrize("warp", [False, True])
def test_fronts_follow_the_pixels_through_flips_turns_cuts_and_mosaics(tmp_path, warp):
    path = write_raster(tmp_path / "a.tif", paint())
    tiles = cut_scene(str(path), (160, 160), labels(), 128, 32, "clip")
    more = {"INPUT__TURNS": "any", "INPUT__WARP": warp, "INPUT__SCALE_RANGE": (0.8, 1.3)}
    cfg = tiny_config("igoformer-small", MODEL__HEADING=True, TILES__SIZE=128, TILES__OVERLAP=32)
    cfg.merge_from_list([p for k, v in more.items() for p in (k.replace("__", "."), v)])
    mapper, errors = TileMapper(cfg, classes=["boat"]), []
    np.random.seed(0)
    for number in range(24):
        item = mapper(tiles[number % 4]._replace(partners=tuple(tiles) if number % 2 else ()))
        image = item["image"].permute(1, 2, 0).numpy()
        for box in item["instances"].gt_boxes.tensor.numpy():
            inner = shapely.polygons(boxes_to_corners(box)[0]).buffer(-2)
            mask = shapely.contains_xy(inner, *np.indices(image.shape[:2])[::-1] + 0.5)
            if (mask := mask & (image[..., 0] > 245)).sum() > 40:
                errors.append(gap(uphill(image, mask), -box[4]))
    # The box of a piece can take in a part of the boat in the next cell of a mosaic.
    assert len(errors) > 40
    assert np.percentile(errors, 95) < 5


def test_the_head_turns_any_spelling_of_a_box_to_one_front():
    torch.manual_seed(0)
    head, pyramid = HeadingHead(8), Pyramid([torch.randn(1, 8, 40, 40)], [4])
    boxes = torch.tensor(BOATS).float()[None]
    with torch.no_grad():
        faced = head.facing_front(pyramid, boxes)
        turned = head.facing_front(pyramid, boxes[..., [0, 1, 3, 2, 4]] + torch.eye(5)[4] * 90)
        assert not head(pyramid, faced).argmax(-1).any()
    assert turned == approx(faced, abs=1e-4)
    assert_same_boxes(boxes_to_corners(faced[0]), BOATS)


def test_the_head_adds_one_loss_and_moves_no_box():
    plain, model = (tiny_model("igoformer-small", MODEL__HEADING=on) for on in (False, True))
    batch, losses = [sample(model, 3), sample(model, 0)], []
    for one in plain, model:
        torch.manual_seed(0)
        with EventStorage():
            losses.append({name: loss.item() for name, loss in one(batch).items()})
    assert losses[1].pop("loss_heading") == approx(2 * np.log(4), rel=0.2)
    assert losses[0] == losses[1]
    with torch.no_grad():
        before, after = (m.eval()(batch)[0]["instances"].pred_boxes.tensor for m in (plain, model))
    assert_same_boxes(boxes_to_corners(after), before, 1e-4)
    assert after[:, 4].abs().max() > 90


@pytest.mark.parametrize(("had", "has"), [(False, True), (True, False), (True, True)])
def test_fine_tuning_adds_keeps_or_drops_the_head(tmp_path, had, has):
    before, after = (tiny_config("igoformer-small", MODEL__HEADING=on) for on in (had, has))
    trained = tiny_model("igoformer-small", shaken=True, MODEL__HEADING=had)
    save_model(tmp_path / "model.safetensors", trained, before, "abc")
    tuned = model_from_file(after, ModelFile.open(tmp_path), "abc", type(trained)).state_dict()
    assert any(name.startswith("heading_head") for name in tuned) == has
    assert all(value.equal(tuned.get(name, value)) for name, value in trained.state_dict().items())


@pytest.mark.parametrize("tta", [False, True])
def test_a_boat_longer_than_a_tile_keeps_its_front(tta):
    boats = np.array([[100, 50, 14, 170, 262], [100, 130, 14, 170, 75.0]])
    found = lookout(tile=96, overlap=24, tta=tta).predict(paint(boats, (190, 200)))
    assert_headings(found, boats)
    assert found.boxes[:, 2] == approx(170, abs=4)


def test_views_outvote_the_front_of_the_most_confident_one():
    def view(degrees, score):
        return RawDetections(np.array([[9.0, 9, 4, 12, degrees]]), np.array([score]), np.array([0]))

    (box,) = fuse([view(0, 0.8), view(179, 0.6), view(-179, 0.6)], 9, True, heading=True).boxes
    assert box == approx([9, 9, 4, 12, 180])


SOUTH_UP = Affine(0.5, 0, 500000, 0, 0.5, 4000000)


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".shp", ".csv"])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_map_has_the_heading_and_starts_each_ring_at_the_front(tmp_path, suffix, mirrored):
    raster = write_raster(tmp_path / "a.tif", paint(), SOUTH_UP if mirrored else at())
    api.predict(lookout(), raster, out := tmp_path / f"found{suffix}")
    shapes, headings = read_map(out)
    expected = (180 - BOATS[:, 4]) % 360 if mirrored else BOATS[:, 4]
    assert np.sort(headings) == approx(np.sort(expected), abs=1)
    rings = shapely.get_exterior_ring(shapes)
    assert (shapely.is_ccw(rings) == (suffix != ".shp")).all()
    points = shapely.get_coordinates(rings).reshape(-1, 5, 2)
    east, north = (points[:, :2].mean(1) - points[:, :4].mean(1)).T
    east *= np.cos(np.radians(36.1)) if suffix in (".geojson", ".csv") else 1
    assert gap(np.degrees(np.arctan2(east, north)), headings).max() < 1
    if suffix != ".csv":
        assert_headings(read_back(out))


def test_a_stopped_job_on_neighbours_with_stretched_pixels(tmp_path):
    tall = paint().repeat(2, 0)
    for name, x in ("west", 0), ("east", 115):
        place = at(x) @ Affine.scale(1, 0.5)
        write_raster(tmp_path / "in" / f"{name}.tif", tall[:, x : x + 115], place)
    predictor, out = lookout(tile=192, overlap=96, batch=1), tmp_path / "found.gpkg"
    predictor.backend.batches = 6
    with pytest.raises(KeyboardInterrupt):
        api.predict(predictor, tmp_path / "in", out)
    predictor.backend.batches = 8  # too few to start again
    api.predict(predictor, tmp_path / "in", out)
    assert np.sort(read_map(out)[1]) == approx(np.sort(BOATS[:, 4]), abs=3)


def corrected_map(folder, predictor, change):
    api.predict(predictor, write_raster(folder / "a.tif", paint()), out := folder / "a.geojson")
    document = json.loads(out.read_text())
    for feature in document["features"]:
        change(feature["properties"], feature["geometry"]["coordinates"][0])
    out.write_text(json.dumps(document))
    return out


def test_a_corrected_map_gives_its_headings(tmp_path):
    def correct(values, ring):
        if values["heading"] < 90:  # turned round, in a GIS that also rewinds the ring
            values["heading"] = "235,5"
            ring.reverse()
        elif values["heading"] < 180:  # a vertex is added
            ring.insert(2, np.mean(ring[1:3], 0).tolist())
        else:  # drawn anew, front first
            values["heading"] = None

    turned = BOATS.copy()
    turned[0, 4] = 240
    assert_headings(read_back(corrected_map(tmp_path, lookout(), correct)), turned)


def test_a_box_that_was_rotated_in_a_gis_takes_its_front_along(tmp_path):
    def correct(values, ring):
        if values["heading"] > 300:  # a rough heading is typed in, and the box stays
            values["heading"] = 100
        else:
            centre, squash = np.mean(ring[:4], 0), np.cos(np.radians(36.1))
            points = (ring - centre) @ [squash, 1j] * np.exp(-1j * np.radians(130))
            ring[:] = (np.c_[points.real / squash, points.imag] + centre).tolist()

    boats = BOATS + np.outer([130, 130, 130, 180], [0, 0, 0, 0, 1])
    assert_headings(read_back(corrected_map(tmp_path, lookout(), correct)), boats)


def test_a_map_of_axes_or_of_unreadable_headings_is_refused(tmp_path):
    axes = corrected_map(tmp_path / "axes", lookout(heading=False), lambda *_: None)
    with pytest.raises(AerodetError, match="all under 180"):
        read_back(axes)
    words = corrected_map(tmp_path / "words", lookout(), lambda v, _: v.update(heading="north"))
    with pytest.raises(AerodetError, match="feature 1: 'north' is not a number"):
        read_back(words)
    assert len(read_back(axes, None)) == len(read_back(words, None)) == 4


@pytest.mark.parametrize("to", WRITTEN_FORMATS)
def test_pre_labels_keep_their_fronts(tmp_path, to):
    raster = write_raster(tmp_path / "in" / "a.tif", paint(), SOUTH_UP)
    api.predict(lookout(), raster, tmp_path / "out", to=to)
    assert_headings(read_back(tmp_path / "out"))


def test_split_and_merge_keep_fronts(aerodet_command, tmp_path):
    write_raster(tmp_path / "data/images/a.tif", paint())
    dota.write_labels(tmp_path / "data/labelTxt/a.txt", labels())
    patches, found, merged = (tmp_path / name for name in ("patches", "found", "merged"))
    aerodet_command("split", tmp_path / "data", "--out", patches, "--size", 96, "--overlap", 32)
    assert api.evaluate(lookout(), patches).mean("heading_accuracy") == 1
    api.predict(lookout(), patches / "images", found)
    aerodet_command("merge", found, "--manifest", patches, "--out", merged)
    assert "heading" not in aerodet_command("score", tmp_path / "data", merged)
    aerodet_command(
        "score", tmp_path / "data", merged, "--heading", "--json", tmp_path / "score.json"
    )
    assert json.loads((tmp_path / "score.json").read_text())["heading_accuracy"] == 1


def test_the_report_by_hand():
    boats = BOATS + np.outer([2, -6, 180, 10], [0, 0, 0, 0, 1])
    report = score(
        {"a": labels()}, {"a": labels(boats).with_fronts()}, ["boat"], PROTOCOLS["default"]
    )
    metrics = report.metrics()
    assert (metrics["heading_error"], metrics["heading_accuracy-boat"]) == approx((8, 75))
    assert metrics["AP50"] == 100
    # A label that was drawn as an outline has no front to compare with.
    truth = {"a": replace(labels(), has_front=np.array([True, True, False, True]))}
    partial = score(truth, {"a": labels(boats).with_fronts()}, ["boat"], PROTOCOLS["default"])
    assert partial.mean("heading_accuracy") == 1
    upright = {"a": labels(BOATS * [1, 1, 1, 1, 0]).with_fronts()}
    assert "heading" not in str(score(upright, upright, ["boat"], PROTOCOLS["default"]))


def test_a_picture_marks_the_front_only_if_there_is_one():
    boat, blank = labels(np.array([[30, 15, 16, 50, 90.0]])), np.zeros((30, 60, 3), np.uint8)
    plain, marked = (
        draw_objects(blank, one, {"boat": (255, 0, 0)}) for one in (boat, boat.with_fronts())
    )
    assert (plain[15, 49, 0], marked[15, 49, 0], marked[15, 11, 0]) == (0, 255, 0)


def test_training_with_headings(aerodet_command, tmp_path):
    for split in "train", "val":
        write_scenes(tmp_path / "data" / split, 1, seed=5, size=96, count=3)
    settings = tiny_settings(SOLVER__MAX_ITER=2, SOLVER__IMS_PER_BATCH=1)
    run = tmp_path / "run"
    aerodet_command("train", tmp_path / "data", "--out", run, "--heading", *settings)
    assert "loss_heading" in (run / "metrics.json").read_text()
    assert api.load(run).predict(paint(), 0).has_front.all()


def test_what_has_no_front_is_refused(tmp_path):
    def train(model=None, **options):
        api.train(tmp_path, tmp_path / "run", model, heading=True, **options)

    write_raster(tmp_path / "images/a.tif", paint())
    dota.write_labels(tmp_path / "labelTxt/a.txt", labels(BOATS * [1, 1, 1, 1, 0]))
    with pytest.raises(AerodetError, match="QODETR cannot learn headings"):
        train("qodetr-small")
    with pytest.raises(AerodetError, match="horizontal boxes or points, which have no front"):
        train()
    outline = [[5, 5], [40, 20], [50, 30], [35, 32], [2, 14]]
    shapes = [{"label": "boat", "points": p} for p in (labels().corners[0].tolist(), outline)]
    (tmp_path / "images/a.json").write_text(json.dumps({"imagePath": "a.tif", "shapes": shapes}))
    with pytest.raises(AerodetError, match=r"a\.json, shapes\[1\]: the label has no front"):
        train(format="labelme")
    assert not (tmp_path / "run").exists()


def test_check_warns_of_long_first_sides(aerodet_command, tmp_path):
    write_raster(tmp_path / "images/a.tif", paint())
    sideways = labels().with_corners(np.roll(labels().corners, 1, 1))
    dota.write_labels(tmp_path / "labelTxt/a.txt", sideways)
    assert "a.txt:1: the first side is a long one" in aerodet_command(
        "check", tmp_path, "--heading"
    )
