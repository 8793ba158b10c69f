"""Known traps of aerial detection that reach across packages, each with its right value."""

import subprocess
import sys

import numpy as np
import pytest
import rasterio
import torch
from PIL import Image

from aerodet import api
from aerodet.data.catalog import register_dota
from aerodet.data.layouts import scoring_split
from aerodet.data.loader import training_tiles
from aerodet.data.mapper import TileMapper
from aerodet.engine.model_file import save_model
from aerodet.evaluation.merging import merge_scenes
from aerodet.formats import dota
from aerodet.formats.detections import read_detections, write_detections
from aerodet.formats.patches import Patch, PatchSet, read_manifest, write_manifest
from aerodet.geometry import Objects, boxes_to_corners, iou
from aerodet.geometry.polygons import visible_fractions
from aerodet.modeling.losses import SetLoss
from aerodet.modeling.structures import Predictions, Targets
from aerodet.scenes.raster import Raster
from aerodet.scenes.tiles import Window, tile_grid
from aerodet.visualization.drawing import draw_objects, palette
from tests.miniatures import UTM, write, write_geotiff, write_image, write_split
from tests.models import Blobs, stand_in, tiny_config, tiny_model
from tests.oracles import assert_same_boxes

BOX = (100, 50, 40, 20, 30)


def tiles_of(folder):
    register_dota("traps", folder)
    return training_tiles(tiny_config("igoformer", DATASETS__TRAIN=["traps"]))[0]


def test_a_name_with_a_space_survives_maps_and_the_manifest(tmp_path):
    tank = dota.read_labels(write(tmp_path / "a.txt", "10 10 50 10 50 30 10 30 storage tank 1"))
    write_manifest(tmp_path / "manifest.json", PatchSet({}, {"a": tank}))
    back = read_manifest(tmp_path).labels["a"]
    assert (back.classes.tolist(), back.difficult.tolist()) == (["storage tank"], [1])
    with Raster(write_geotiff(tmp_path / "a.tif")) as raster:
        places = {"a": raster.georeference}
    for path in tmp_path / "found.gpkg", tmp_path / "found.geojson":
        write_detections(path, [("a", tank)], ["storage tank"], georeferences=places)
        assert read_detections(path, images={"a": raster.path}).classes == ("storage tank",)


def test_a_yolo_box_over_the_edge_is_two_thirds_visible(tmp_path):
    write_image(tmp_path / "images/a.png")
    write(tmp_path / "labels/a.txt", "0 0.9 0.4 1.05 0.4 1.05 0.6 0.9 0.6")
    corners = scoring_split(tmp_path).labels["a"].corners
    assert visible_fractions(corners, (0, 0, 200, 100)) == pytest.approx([2 / 3])


def test_half_precision_predictions_have_finite_costs():
    box, first = torch.tensor([[500.0, 500, 300, 300, 0]]), torch.zeros(1, dtype=torch.long)
    found = Predictions(torch.full((1, 1, 1, 1), 12).half(), box.half().view(1, 1, 1, 5))
    loss = SetLoss(
        distance=lambda a, b: (a - b).abs().sum(-1),
        overlap=iou,
        cost_weights=(1, 1, 1),
        loss_weights=(1, 1, 1),
    )
    costs = loss.costs(found, Targets(box, first, first, [1], torch.tensor(1.0)))
    # The class cost is less 0.75 times the background's log loss of 12.
    assert costs.flatten().tolist() == pytest.approx([-9, 0, 0], abs=0.01)


def test_images_without_objects_are_trained_on(tmp_path):
    tiles = tiles_of(write_split(tmp_path, {"a": ["ship"], "b": []}))
    assert [len(tile.objects) for tile in tiles] == [1, 0]


def test_a_turned_box_comes_back_from_a_shrunk_scene():
    tiles = [("p", Window(0, 0, 1024, 1024), Objects.from_boxes([BOX], "ship"))]
    merged = merge_scenes(tiles, {"p": Patch("a", 824, 0, zoom=0.5)}, "seams", 0.1, False)
    assert_same_boxes(merged["a"].corners, [(1848, 100, 80, 40, 30)])


def test_five_scenes_with_awkward_names_keep_their_own_detections(tmp_path):
    files = ["a.v1.tif", "a.v2.tif", "b__1__824___0.png", "north/c.png", "south/c.png"]
    for x, file in enumerate(files):
        pixels = np.zeros((40, 60), np.uint8)
        pixels[10:20, x : x + 20] = 255
        Image.fromarray(pixels).save(write(tmp_path / "in" / file, ""))
    api.predict(stand_in(Blobs()), tmp_path / "in", tmp_path / "out")
    found = read_detections(tmp_path / "out").images
    assert list(found) == [file[:-4] for file in files]
    for x, objects in enumerate(found.values()):
        assert_same_boxes(objects.corners, [(x + 10, 15, 20, 10, 0)])


def test_nan_is_no_data_and_zero_is_data(tmp_path):
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 5, 1, 1, *UTM, "float32", -9999) as file:
        file.write(np.float32([[[-9999, np.nan, 0, 0.2, 1]]]))
    with Raster(tmp_path / "a.tif") as raster:
        values, valid = raster.sample()
        assert values[valid].ravel() == pytest.approx([0, 0.2, 1])


def test_a_turned_jpeg_is_upright_in_training_prediction_and_drawing(tmp_path, aerodet_command):
    stored, exif, upright = np.zeros((100, 200, 3), np.uint8), Image.Exif(), (85, 40, 40, 10, 90)
    stored[10:20, 20:60], exif[0x0112] = 255, 6
    photo = write(tmp_path / "images/a.jpg", "")
    Image.fromarray(stored).save(photo, exif=exif, quality=100)
    dota.write_labels(tmp_path / "labelTxt/a.txt", Objects.from_boxes([upright], "ship"))

    sample = TileMapper(classes=["ship"])(*tiles_of(tmp_path))
    assert sample["image"].shape == (3, 200, 100) and sample["image"][:, 20:60, 80:90].min() > 200
    assert_same_boxes(boxes_to_corners(sample["instances"].gt_boxes.tensor), [upright], 1e-5)
    assert_same_boxes(stand_in(Blobs()).predict(photo).corners, [upright])
    aerodet_command("visualize", photo, "--labels", tmp_path, "--out", tmp_path / "out")
    picture = np.array(Image.open(next((tmp_path / "out").iterdir())))
    assert picture[40, 85].min() > 200
    assert np.ptp(picture[40, 79:81], axis=1).max() > 50  # the coloured outline


@pytest.mark.parametrize("tiled", [True, False])
def test_a_window_of_a_huge_scene_is_read_by_itself(tmp_path, tiled):
    path, side = tmp_path / "a.tif", 40_000
    profile = {"tiled": tiled, "sparse_ok": True, "compress": "zstd"}
    with rasterio.open(path, "w", "GTiff", side, side, 3, *UTM, "uint8", **profile) as file:
        file.write(np.full((3, 1, 1), 77, np.uint8), window=((side - 1, side), (side - 1, side)))
    with Raster(path) as raster:
        windows = tile_grid(raster.width, raster.height, 1024, 200)
        pixels = raster.read(windows[-1])
    assert (len(windows), pixels.shape) == (2401, (1024, 1024, 3))
    assert pixels[-1, -1].tolist() == [77] * 3


def test_the_outline_touches_the_pixels_at_its_corners():
    black = np.zeros((100, 200, 3), np.uint8)
    picture = draw_objects(black, Objects.from_boxes([BOX], "ship"), palette(["ship"]))
    spots = [(112, 31), (88, 69), (112, 69), (100, 50)]
    assert [bool(picture[y, x].any()) for x, y in spots] == [True, True, False, False]


def test_a_model_that_was_configured_for_a_gpu_loads_anywhere(tmp_path):
    cfg = tiny_config("igoformer-small", MODEL__DEVICE="cuda:7")
    save_model(tmp_path / "model.safetensors", tiny_model("igoformer-small"), cfg, list("abc"))
    predictor = api.load(tmp_path / "model.safetensors")
    assert len(predictor.predict(np.full((100, 200, 3), 9, np.uint8), 0))


def test_a_detectron2_built_for_another_pytorch_gets_the_install_command(tmp_path):
    failure = "raise ImportError('undefined symbol: x', name='_C', path=__file__)"
    write(tmp_path / "detectron2/__init__.py", failure)
    code = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from aerodet.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "train", "data", "--out", tmp_path / "run"]
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode == 1
    assert "conda-forge detectron2" in failed.stderr and "Traceback" not in failed.stderr
