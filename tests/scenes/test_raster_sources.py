import numpy as np
import pytest
import rasterio
from rasterio.vrt import WarpedVRT

from aerodet.errors import AerodetError
from aerodet.scenes.raster import Raster, open_raster
from aerodet.scenes.tiles import Window
from tests.server import serving

NOISE = np.random.default_rng(0).integers(1, 256, size=(2048, 2048, 3), dtype=np.uint8)


@pytest.fixture
def cog(tmp_path):
    path, transform = tmp_path / "scene.tif", rasterio.Affine(0.5, 0, 500000, 0, -0.5, 4000000)
    with rasterio.open(
        path, "w", "GTiff", 2048, 2048, 3, "EPSG:32633", transform, "uint8", tiled=True
    ) as file:
        file.write(NOISE.transpose(2, 0, 1))
    return path


def test_a_window_of_a_url_fetches_a_small_part_of_the_file(cog):
    with serving(cog) as server, Raster(server.url) as raster:
        assert raster.resolution == pytest.approx(0.5, rel=1e-3)
        pixels = raster.read(Window(600, 700, 900, 1000))
        assert server.sent.value < 0.1 * cog.stat().st_size
    np.testing.assert_array_equal(pixels, NOISE[700:1000, 600:900])


@pytest.mark.parametrize("limit", [0, 100_000])
def test_a_dropped_connection_is_an_error_without_the_token_and_is_not_remembered(cog, limit):
    with serving(cog) as server:
        url, server.limit.value = f"{server.url}?token=secret", limit
        with pytest.raises(AerodetError, match="could not be fetched") as error, Raster(url) as r:
            r.read(Window(0, 0, 512, 512))
        assert server.url in str(error.value)
        assert "secret" not in str(error.value)
        server.limit.value = 1 << 60
        with Raster(url) as raster:
            np.testing.assert_array_equal(raster.read(Window(0, 0, 512, 512)), NOISE[:512, :512])


def test_the_version_changes_with_the_file(cog):
    def version(source):
        with Raster(source) as raster:
            return raster.version

    with serving(cog) as server:
        before = version(cog), version(server.url)
        assert before == (version(cog), version(server.url))
        with rasterio.open(cog, "r+") as file:
            file.write(np.zeros((3, 8, 8), np.uint8), window=((0, 8), (0, 8)))
        assert version(cog) != before[0]
        assert version(server.url) != before[1]


def test_an_open_data_set_is_read_and_left_open(cog):
    with rasterio.open(cog) as file, WarpedVRT(file) as warped:
        for dataset in file, warped:
            with open_raster(dataset) as raster:
                np.testing.assert_array_equal(raster.read(Window(5, 6, 9, 9)), NOISE[6:9, 5:9])
                assert raster.georeference.crs == "EPSG:32633"
            assert not dataset.closed
    with pytest.raises(AerodetError, match="closed"):
        open_raster(file)


def test_an_arrays_transparent_pixels_are_black():
    pixels = np.array([[(10, 20, 30, 255), (10, 20, 30, 0)]], np.uint8)
    assert open_raster(pixels).read().tolist() == [[[10, 20, 30], [0, 0, 0]]]
    assert pixels[0, 1, 0] == 10
