"""What a notebook does with a prediction."""

import io

import numpy as np
import pytest
import rasterio
from PIL import Image

from aerodet.errors import AerodetError
from aerodet.formats.detections import read_detections
from aerodet.geometry import Objects
from tests.inference.test_job import BOX, read_with_gdal, write_scene
from tests.models import Blobs, stand_in
from tests.oracles import assert_same_boxes


@pytest.fixture
def scene(tmp_path):
    return write_scene(tmp_path / "a.tif")


def test_it_prints_a_summary_and_indexes_like_objects(scene):
    found = stand_in(Blobs(extra=[(20, 20, 9, 9, 0)]), ["ship"]).predict(scene)
    assert repr(found) == "2 detections (ship 2), confidence 0.90 to 0.90"
    assert (repr(found[found.scores > 1]), found[0].counts) == ("No detections", {"ship": 1})
    assert len(Objects.concatenate([found, found])) == 4


def test_it_shows_as_a_picture_also_after_its_data_set_is_closed(scene):
    with rasterio.open(scene) as dataset:
        found = stand_in(Blobs()).predict(dataset)
    shown = np.array(Image.open(io.BytesIO(found._repr_png_())))
    red, green, _ = shown[39, 100].astype(int)
    assert (red > green + 50, shown[20, 20].tolist()) == (True, [40, 40, 40])
    scored = np.array(found.picture(scores=True))
    assert (scored[:38] != shown[:38]).any()
    assert found.picture(max_side=100).width == 100
    scene.unlink()
    assert found._repr_png_() is None


@pytest.mark.parametrize("name", ["found.gpkg", "found.geojson", "found.json", "found"])
def test_it_saves_to_any_format(scene, tmp_path, name):
    path = stand_in(Blobs()).predict(scene).save(tmp_path / name)
    assert_same_boxes(read_detections(path, images={"a": scene}).images["a"].corners, [BOX], 1e-4)


def test_saving_replaces_no_input_and_no_foreign_file(tmp_path):
    Image.new("L", (50, 50), 200).save(image := tmp_path / "a.png")
    found = stand_in(Blobs()).predict(image)
    with pytest.raises(AerodetError, match="is an input"):
        found.save(image, overwrite=True)
    (mine := tmp_path / "mine.json").write_text("[1]")
    with pytest.raises(AerodetError, match="--overwrite"):
        found.save(mine)
    assert len(read_detections(found.save(mine, overwrite=True)).images["a"]) == 1
    assert Image.open(found.save(tmp_path / "b.png")).width == 50


def test_transparent_pixels_of_an_array_hold_nothing(tmp_path):
    pixels = np.full((100, 200, 4), 40, np.uint8)
    pixels[..., 3] = pixels[40:60, 80:120] = pixels[5:15, 5:15] = 255
    pixels[:20, :20, 3] = 0
    found = stand_in(Blobs()).predict(pixels)
    assert_same_boxes(found.corners, [BOX])
    assert found.picture().width == 200
    with pytest.raises(AerodetError, match="no georeference"):
        found.save(tmp_path / "found.gpkg")


def test_a_geodataframe_is_in_map_coordinates(scene, tmp_path):
    pytest.importorskip("geopandas")
    found = stand_in(Blobs()).predict(scene)
    frame = found.to_geodataframe()
    assert (frame.crs.to_epsg(), frame["class"].tolist()) == (32633, ["a"])
    assert frame.total_bounds.tolist() == [500040, 3999970, 500060, 3999980]
    assert frame.geometry[0] == read_with_gdal(found.save(tmp_path / "a.gpkg"))[0][0]
    assert found[:0].to_geodataframe().empty
