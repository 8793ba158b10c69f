"""Reading more bands than a picture has."""

import numpy as np
import pytest
import rasterio
from PIL import Image

from aerodet.errors import AerodetError
from aerodet.scenes import raster as raster_module
from aerodet.scenes.raster import Raster, open_raster
from aerodet.scenes.scene import Header, Scene
from aerodet.scenes.tiles import Window
from aerodet.scenes.training_range import learn_value_range
from tests.rasters import at, write_raster

FOUR = 1, 2, 3, 4
NO_LABELS = np.zeros((0, 4, 2))
BYTES = np.random.default_rng(0).integers(20, 240, (48, 64, 6), np.uint8)


def read(source, bands, ranges=None, *window):
    with open_raster(source, bands, ranges) as raster:
        return raster.read(*window)


@pytest.mark.parametrize(
    ("bands", "channels"),
    [((5,), [4, 4, 4]), ((2, 6), [1, 1, 1, 5]), ((3, 2, 1, 6, 4), [2, 1, 0, 5, 3])],
)
def test_a_picture_comes_first_and_the_other_bands_follow(tmp_path, bands, channels):
    path = write_raster(tmp_path / "a.tif", BYTES)
    assert (read(path, bands) == BYTES[..., channels]).all()
    assert (read(BYTES[..., np.subtract(bands, 1)], bands) == BYTES[..., channels]).all()


def test_each_band_has_its_range_and_its_own_gaps(tmp_path):
    pixels = np.float32([[[0, 500, 1000, 2], [1000, 1000, 1000, np.nan], [200, 200, 200, 10]]])
    shown = read(write_raster(tmp_path / "a.tif", pixels), FOUR, (0, 1000) * 3 + (0, 10))
    assert shown.tolist() == [[[0, 128, 255, 51], [255, 255, 255, 0], [51, 51, 51, 255]]]


def test_a_vrt_may_stack_bands_of_different_types(tmp_path):
    write_raster(tmp_path / "rgb.tif", BYTES[..., :3])
    write_raster(tmp_path / "height.tif", BYTES[..., 3].astype(np.float32) / 10)
    sources = [("Byte", "rgb", n) for n in (1, 2, 3)] + [("Float32", "height", 1)]
    bands = "".join(
        f'<VRTRasterBand dataType="{kind}"><SimpleSource><SourceFilename relativeToVRT="1">{name}'
        f".tif</SourceFilename><SourceBand>{n}</SourceBand></SimpleSource></VRTRasterBand>"
        for kind, name, n in sources
    )
    path = tmp_path / "stack.vrt"
    path.write_text(f'<VRTDataset rasterXSize="64" rasterYSize="48">{bands}</VRTDataset>')
    ranges = learn_value_range([(path, NO_LABELS, None)], FOUR)
    assert ranges == pytest.approx((0, 255) * 3 + (0, 24), abs=0.5)
    assert (read(path, FOUR, (0, 255) * 3 + (0, 25.5)) == BYTES[..., :4]).all()


def test_colours_share_a_range_and_other_units_do_not(tmp_path):
    path = write_raster(tmp_path / "a.tif", BYTES[..., :4] * np.float32([10, 9, 8, 0.01]))
    colours = learn_value_range([(path, NO_LABELS, None)])
    ranges = learn_value_range([(path, NO_LABELS, None)], FOUR)
    assert ranges[:6] == colours * 3
    assert ranges[6:] == pytest.approx((0, 2.4), abs=0.05)
    mixed = learn_value_range([(path, NO_LABELS, None)], (1, 4, 3))
    assert mixed[1::2] == pytest.approx((2400, 2.4, 1920), rel=0.02)
    assert read(path, (1, 4, 3), mixed).std((0, 1)).min() > 50


def test_flat_ground_is_not_stretched_but_other_units_are(tmp_path):
    ranges, pixels = (0, 2550) * 3 + (0, 30), BYTES[..., :4] * np.float32([10, 10, 10, 0.001])
    assert read(write_raster(tmp_path / "flat.tif", pixels), FOUR, ranges)[..., 3].max() == 2
    shown = read(write_raster(tmp_path / "small.tif", pixels / 1000), FOUR, ranges)
    assert shown.max((0, 1)).tolist() == [255] * 4


@pytest.mark.parametrize("shrink", [1, 2, 0.5])
def test_a_band_that_is_tagged_as_alpha_hides_nothing(tmp_path, shrink):
    pixels = BYTES[..., :4].copy()
    pixels[:, :30, 3] = 0
    path = write_raster(tmp_path / "a.tif", pixels)
    with rasterio.open(path) as file:
        assert file.colorinterp[3].name == "alpha"
    size = round(64 / shrink), round(48 / shrink)
    planes = [Image.fromarray(plane).resize(size, Image.BILINEAR) for plane in pixels.T.mT]
    for source in path, pixels:
        Header.read(source, FOUR)
        assert (read(source, FOUR, None, None, shrink) == np.dstack(planes)).all()


def test_a_missing_band_is_named(tmp_path):
    with pytest.raises(AerodetError, match=r"rgb\.tif: has no band 4, only bands 1 to 3"):
        Header.read(write_raster(tmp_path / "rgb.tif", BYTES[..., :3]), FOUR)
    ortho = np.dstack([BYTES[..., :3], np.full((48, 64), 255, np.uint8)])
    ortho[:10] = 0
    with pytest.raises(AerodetError, match=r"rgba\.tif: its band 4 is transparency"):
        Header.read(write_raster(tmp_path / "rgba.tif", ortho), FOUR)
    with pytest.raises(AerodetError, match="rows x columns x 4"):
        Header.read(BYTES[..., :3], FOUR)
    with pytest.raises(AerodetError, match=r"for 2 bands, but .* names 4"):
        Raster(tmp_path / "rgba.tif", FOUR, (0, 1, 0, 1))


def test_rasters_that_touch_share_each_bands_range(tmp_path):
    pixels, bands = BYTES * np.float32([1, 1, 1, 1, 0.01, 100]), (*FOUR, 5, 6)
    pixels[:, 32:, 4] /= 2
    left = write_raster(tmp_path / "a.tif", pixels[:, :32])
    right = write_raster(
        tmp_path / "b.tif", pixels[:, 32:], at() @ rasterio.Affine.translation(32, 0)
    )
    with Scene({path: Header.read(path, bands) for path in (left, right)}).open(bands) as reader:
        shown = reader.read()
    for band in range(6):
        assert np.corrcoef(shown[..., band].ravel(), pixels[..., band].ravel())[0, 1] > 0.999


def test_the_row_cache_keeps_every_channel(tmp_path, monkeypatch):
    monkeypatch.setattr(raster_module, "_MAX_ROW_IN_MEMORY", 100)
    with Raster(write_raster(tmp_path / "a.tif", BYTES), (*FOUR, 5)) as raster:
        for x in 0, 10, 30:
            assert (raster.read(Window(x, 4, x + 20, 24)) == BYTES[4:24, x : x + 20, :5]).all()
        assert raster._rows
