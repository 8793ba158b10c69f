import cv2
import numpy as np
import pytest
import shapely

from aerodet.data.generated import generate_scene
from aerodet.geometry import boxes_to_corners
from aerodet.scenes.raster import Raster
from aerodet.scenes.training_range import learn_value_range
from tests.rasters import write_raster

BYTES, LABELS = generate_scene(np.random.default_rng(0), 400, 400, 30)
DEEP = BYTES.astype(np.uint16) * 8 + 200
NO_LABELS = np.zeros((0, 4, 2))


def value_range(path, pixels, given=None):
    with Raster(write_raster(path / "scene.tif", pixels), value_range=given) as raster:
        return raster.value_range


def assert_near(found, expected, share=0.06):
    assert found == pytest.approx(expected, abs=share * (expected[1] - expected[0]))


def sea(side=400):
    return np.random.default_rng(0).normal((450, 700, 850), 30, (side, side, 3)).astype(np.uint16)


def clouded(pixels, share, soft):
    rng = np.random.default_rng(1)
    field = cv2.resize(rng.normal(size=(6, 6)), pixels.shape[:2], interpolation=cv2.INTER_CUBIC)
    cover = ((field - np.quantile(field, 1 - share)) / (0.3 if soft else 1e-9)).clip(0, 1)[
        ..., None
    ]
    return (pixels * (1 - cover) + rng.normal(7000, 100, pixels.shape) * cover).astype(np.uint16)


def test_a_guess_recovers_the_8_bit_picture(tmp_path):
    assert_near(value_range(tmp_path, DEEP), (200, 2240), 0.1)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("share", [0.02, 0.05, 0.4])
def test_cloud_does_not_change_the_guess(tmp_path, share, soft):
    found = value_range(tmp_path, clouded(DEEP, share, soft))
    assert_near(found, value_range(tmp_path, DEEP), max(0.06, share / 2))


@pytest.mark.parametrize("rows", [8, 300])
@pytest.mark.parametrize(
    ("fill", "dtype"),
    [(0, "uint16"), (65535, "uint16"), (-32768, "int16"), (-9999, "float32"), (3.4e38, "float32")],
)
def test_untagged_fill_does_not_change_the_guess(tmp_path, fill, dtype, rows):
    filled = np.pad(DEEP.astype(dtype), ((0, rows), (0, 0), (0, 0)), constant_values=fill)
    assert_near(value_range(tmp_path, filled), value_range(tmp_path, DEEP), 0.01)


def test_bright_fill_is_no_data_and_a_glint_is_white(tmp_path):
    pixels = DEEP.copy()
    pixels[:, 380:] = pixels[100:103, 100:103] = 65535
    with Raster(write_raster(tmp_path / "a.tif", pixels), value_range=(200, 2240)) as raster:
        shown = raster.read()
    assert not shown[:, 380:].any()
    assert (shown[100:103, 100:103] == 255).all()
    np.testing.assert_array_equal(shown[110:, :379], BYTES[110:, :379])


def test_open_water_stays_dark_and_calm_with_ships_with_a_coast_or_with_nothing(tmp_path):
    ships, coast = sea(), sea()
    ships[100:110, 100:140] = 2000
    coast[:, :60] = DEEP[:, :60]
    for pixels in ships, coast, sea():
        assert_near(value_range(tmp_path, pixels), (200, 2000), 0.2)


@pytest.mark.parametrize(("gain", "offset"), [(0.01, 290), (0.1, -25), (4, 29000)])
def test_temperatures_and_decibels_use_the_whole_range(tmp_path, gain, offset):
    grey = BYTES[..., 1].astype(np.float32) * gain + offset
    assert_near((np.array(value_range(tmp_path, grey)) - offset) / gain, (20, 240), 0.12)


@pytest.mark.parametrize("given", [(200.0, 2240.0), (0.0, 0.3), (10.4, 45.2), (0.0, 1.0)])
def test_8_bit_data_ignores_a_range_for_deeper_data(tmp_path, given):
    assert value_range(tmp_path, BYTES, given) is None


def test_a_given_range_holds_unless_the_units_differ(tmp_path):
    given = 200, 2240
    for pixels in DEEP.astype("float32"), sea(), clouded(DEEP, 0.9, False), DEEP // 2:
        assert value_range(tmp_path, pixels, given) == given
    for pixels in DEEP.astype("float32") / 10_000, DEEP * 16:
        assert value_range(tmp_path, pixels, given) == value_range(tmp_path, pixels)
    assert value_range(tmp_path, BYTES, (0, 128)) == (0, 128)


def test_one_range_is_learnt_from_mixed_rasters(tmp_path):
    scenes = [DEEP, clouded(DEEP, 0.05, False), sea(), BYTES, DEEP.astype("float32") / 1e4]
    images = [
        (write_raster(tmp_path / f"{n}.tif", pixels), LABELS.corners, None)
        for n, pixels in enumerate(scenes)
    ]
    assert_near(learn_value_range(images), (200, 2240), 0.1)
    assert learn_value_range(images[3:4]) is None


def test_the_learnt_range_follows_the_labelled_area_and_spans_the_objects(tmp_path):
    pixels = np.hstack([DEEP // 8, DEEP * 4])
    pixels[100:104, 100:104] = 3000
    path, area = write_raster(tmp_path / "a.tif", pixels), shapely.box(0, 0, 400, 400)
    assert learn_value_range([(path, NO_LABELS, area)])[1] < 700
    assert learn_value_range([(path, boxes_to_corners([102, 102, 4, 4, 0]), area)])[1] == 3000
