import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image, ImageOps
from rasterio.enums import ColorInterp

from aerodet.data.augmentation import Rescale
from aerodet.errors import AerodetError
from aerodet.scenes import raster as raster_module
from aerodet.scenes.raster import ArrayRaster, Raster
from aerodet.scenes.tiles import Window, tile_grid


@pytest.fixture
def geotiff(tmp_path):
    def write(pixels, dtype="uint8", colours=None, palette=None, **options):
        planes = np.array(pixels, dtype).transpose(2, 0, 1)
        count, height, width = planes.shape
        path, place = tmp_path / "scene.tif", rasterio.Affine(0.5, 0, 500000, 0, -0.5, 4000000)
        with rasterio.open(
            path, "w", "GTiff", width, height, count, "EPSG:32633", place, dtype, **options
        ) as file:
            if colours:
                file.colorinterp = [ColorInterp[name] for name in colours]
            if palette:
                file.write_colormap(1, palette)
            file.write(planes)
        return path

    return write


def read(path, *window, **options):
    with Raster(path, **options) as raster:
        return raster.read(*window)


def test_deep_values_are_scaled_by_the_given_range(geotiff):
    path = geotiff([[[value] * 3 for value in (0, 1000, 2000, 4000)]], "uint16")
    assert read(path, value_range=(0, 4000))[0, :, 0].tolist() == [0, 64, 128, 255]


def test_every_window_of_a_scene_has_the_same_scaling(geotiff):
    path = geotiff(np.arange(0, 4000, 10).reshape(20, 20, 1), "uint16")
    whole = read(path)
    assert (whole.min(), whole.max()) == (0, 255)
    np.testing.assert_array_equal(read(path, Window(2, 3, 9, 5)), whole[3:5, 2:9])


def test_nodata_in_one_band_or_most_rows_does_not_spoil_the_scaling(geotiff):
    pixels = np.full((40, 6000, 3), -9999)
    pixels[:2] = np.linspace(500, 1500, 6000)[:, None]
    pixels[:, :300, 0] = -9999
    top = read(geotiff(pixels, "int16", nodata=-9999))[0, 300:, 1]
    assert top[[0, 2850, -1]] == pytest.approx([27, 141, 255], abs=2)


def test_resampling_does_not_spread_nan(geotiff):
    pixels = np.where(np.random.default_rng(0).random((200, 200, 1)) < 0.02, np.nan, 1)
    shrunk = read(geotiff(pixels, "float32"), None, 4, value_range=(0, 1))
    assert (shrunk == 255).mean() > 0.96


def test_a_fourth_band_masks_only_if_it_is_alpha(geotiff):
    pixels = np.full((8, 8, 4), (10, 20, 30, 0))
    assert not read(geotiff(pixels, colours=["red", "green", "blue", "alpha"])).any()
    infrared = geotiff(pixels, colours=["red", "green", "blue", "undefined"])
    assert read(infrared)[0, 0].tolist() == [10, 20, 30]
    assert read(infrared, bands=(3, 2, 1))[0, 0].tolist() == [30, 20, 10]


def test_grey_and_palette_images(geotiff):
    assert read(geotiff([[[77]]])).tolist() == [[[77, 77, 77]]]
    assert read(geotiff([[[1]]], palette={1: (200, 100, 50)})).tolist() == [[[200, 100, 50]]]


def test_nodata_and_nan_are_black(geotiff):
    path = geotiff([[[9999], [np.nan], [0], [0.2], [1]]], "float32", nodata=9999)
    assert read(path, value_range=(0, 1))[0, :, 0].tolist() == [0, 0, 0, 51, 255]


def test_one_band_at_nodata_does_not_hide_a_pixel(geotiff):
    path = geotiff([[(9, 9, 9), (9, 80, 120)]], nodata=9)
    assert read(path).tolist() == [[[0, 0, 0], [9, 80, 120]]]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_agrees_with_pillow(tmp_path, orientation, suffix):
    blocks = np.random.default_rng(0).integers(256, size=(2, 4), dtype=np.uint8)
    exif, path = Image.Exif(), tmp_path / f"photo.{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(blocks.repeat(8, 0).repeat(8, 1)).save(path, exif=exif, lossless=True)
    with Image.open(path) as image:
        expected = np.array(ImageOps.exif_transpose(image).convert("RGB"))
    np.testing.assert_allclose(read(path), expected, atol=1)
    np.testing.assert_allclose(read(path, Window(3, 5, 12, 16)), expected[5:16, 3:12], atol=1)


def test_what_cannot_be_read_gets_a_message(tmp_path, geotiff):
    (tmp_path / "text.png").write_text("not an image")
    noise = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)
    for name in "cut.jpg", "cut.png":
        Image.fromarray(noise).save(tmp_path / name)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:9000])
    for name in "text.png", "cut.jpg", "cut.png", "missing.png":
        with pytest.raises(AerodetError, match=name):
            read(tmp_path / name)
    with pytest.raises(AerodetError, match="amplitude"):
        read(geotiff([[[1j]]], "complex64"))
    with pytest.raises(AerodetError, match="bands 1 to 1"):
        read(geotiff([[[1]]]), bands=(3, 2, 1))


def test_an_image_may_have_another_images_suffix_but_may_not_be_a_vrt(tmp_path):
    Image.new("RGB", (8, 4)).save(tmp_path / "a.png", "JPEG")
    for name in "b.vrt", "b.png":
        rasterio.shutil.copy(tmp_path / "a.png", tmp_path / name, driver="VRT")
    for name in "a.png", "b.vrt":
        with Raster(tmp_path / name) as raster:
            assert raster.read().shape == (4, 8, 3)
    with pytest.raises(AerodetError, match="cannot be read as an image"):
        Raster(tmp_path / "b.png")


@pytest.mark.parametrize("shrink", [0.6, 1.5, 2, 4])
def test_a_jpeg_a_png_and_an_array_are_resized_as_training_tiles_are(shrink, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(301, 531, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.jpg")
    pixels = read(tmp_path / "a.jpg")
    Image.fromarray(pixels).save(tmp_path / "a.png")
    expected = Rescale(1 / shrink, 1 / shrink).get_transform(pixels).apply_image(pixels)
    for raster in Raster(tmp_path / "a.jpg"), Raster(tmp_path / "a.png"), ArrayRaster(pixels):
        with raster:
            np.testing.assert_allclose(
                raster.read(Window(0, 0, 531, 301), shrink), expected, atol=2
            )


def test_a_jpegs_world_file_counts_among_its_files(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.jpg")
    (tmp_path / "a.jgw").write_text("0.5\n0\n0\n-0.5\n500000\n4000000\n")
    with Raster(tmp_path / "a.jpg") as raster:
        assert [path.name for path in raster.files] == ["a.jpg", "a.jgw"]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32"])
@pytest.mark.parametrize("layout", ["rgba", "rgbuua", "argb", "ua", "uua"])
def test_alpha_hides_pixels_in_any_layout_and_type(geotiff, layout, dtype):
    names = {"r": "red", "g": "green", "b": "blue", "u": "undefined", "a": "alpha"}
    pixels = np.full((1, 3, len(layout)), 100)
    pixels[0, :, layout.index("a")] = 0, 1, 255
    path = geotiff(pixels, dtype, [names[letter] for letter in layout], nodata=7)
    assert read(path, value_range=(0, 255)).tolist() == [[[0] * 3, [100] * 3, [100] * 3]]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.bmp"])
def test_verify_finds_a_file_that_was_cut_short(tmp_path, name):
    noise, path = np.random.default_rng(0).integers(256, size=(300, 200, 3)), tmp_path / name
    Image.fromarray(noise.astype(np.uint8)).save(path)
    rasterio.shutil.copy(path, tmp_path / "a.vrt", driver="VRT")
    whole = path.read_bytes()
    for source in path, tmp_path / "a.vrt":
        for data in whole, whole + b"trailer":
            path.write_bytes(data)
            with Raster(source) as raster:
                raster.verify()
        path.write_bytes(whole[: len(whole) * 9 // 10])
        with pytest.raises(AerodetError, match=name), Raster(source) as raster:
            raster.verify()


@pytest.mark.parametrize("shrink", [1, 2])
def test_wide_strips_are_decoded_once_and_read_the_same(geotiff, monkeypatch, shrink):
    path = geotiff(np.random.default_rng(0).integers(1, 4000, (150, 500, 4)), "uint16")
    windows = tile_grid(500, 150, 64, 16)
    expected = [read(path, window, shrink, value_range=(0, 4000)) for window in windows]
    decode, rows = Raster._decode, []
    monkeypatch.setattr(raster_module, "_MAX_ROW_IN_MEMORY", 0)
    monkeypatch.setattr(Raster, "_decode", lambda *a: rows.append(a[1].height) or decode(*a))
    with Raster(path, value_range=(0, 4000)) as raster:
        for window, pixels in zip(windows, expected, strict=True):
            # GDAL's filter reaches past the window's edge.
            inner = np.s_[:] if shrink == 1 else np.s_[1:-1, 1:-1]
            np.testing.assert_allclose(raster.read(window, shrink)[inner], pixels[inner], atol=1)
    assert sum(rows) == 64 + 150


@pytest.mark.parametrize("tiled", [False, True])
def test_a_vrt_is_in_strips_only_if_its_sources_are(geotiff, tmp_path, tiled):
    rasterio.shutil.copy(geotiff(np.ones((9, 600, 1)), tiled=tiled), tmp_path / "a.vrt", "VRT")
    with Raster(tmp_path / "a.vrt") as raster:
        assert raster.striped != tiled


def test_a_progressive_jpeg_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    Image.new("L", (40, 40), 99).save(tmp_path / "a.jpg", progressive=True)
    assert (read(tmp_path / "a.jpg") == 99).all()
    monkeypatch.setattr("aerodet.scenes.raster_file._MAX_PROGRESSIVE_PIXELS", 1000)
    with pytest.raises(AerodetError, match="progressive JPEG may have 1,000 pixels"):
        read(tmp_path / "a.jpg")


def test_jpeg_2000(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(60, 90, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.jp2")
    try:
        np.testing.assert_array_equal(read(tmp_path / "a.jp2"), noise)
    except AerodetError as error:
        if "libgdal-jp2openjpeg" not in str(error):
            raise
        pytest.skip("This environment lacks GDAL's JPEG 2000 plug-in; run `make env`.")
