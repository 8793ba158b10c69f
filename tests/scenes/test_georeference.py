import numpy as np
import pyproj
import pytest
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from aerodet.geometry import boxes_to_corners
from aerodet.scenes.raster import Raster
from tests.rasters import write_raster

BLANK = np.zeros((200, 200), np.uint8)
ACROSS = Affine(1e-5, 0, 179.999, 0, -1e-5, 0.001)  # 180° runs down the middle


def georeference(tmp_path, *placement, **options):
    with Raster(write_raster(tmp_path / "a.tif", BLANK, *placement, **options)) as raster:
        return raster.georeference


def control_points():
    pixels = [(0, 0), (200, 0), (0, 200), (200, 200)]
    return [
        GroundControlPoint(y, x, (lon + 180) % 360 - 180, lat)
        for (x, y), (lon, lat) in ((pixel, ACROSS @ pixel) for pixel in pixels)
    ]


def rpcs(longitude):
    """Rows follow the latitude. Columns follow the longitude and, a little, the height."""
    one, longitudes, latitudes, heights = np.eye(20)[:4]
    return RPC(
        height_off=500,
        height_scale=100,
        lat_off=0,
        lat_scale=0.001,
        long_off=longitude,
        long_scale=0.001,
        line_off=99.5,
        line_scale=100,
        samp_off=99.5,
        samp_scale=100,
        line_num_coeff=list(-latitudes),
        samp_num_coeff=list(longitudes + heights / 10),
        line_den_coeff=list(one),
        samp_den_coeff=list(one),
    )


@pytest.mark.parametrize("kind", ["transform", "gcps", "rpcs"])
def test_lengths_and_positions_hold_across_the_antimeridian(tmp_path, kind):
    placement = {"transform": ACROSS, "gcps": control_points(), "rpcs": rpcs(180)}[kind]
    place = georeference(tmp_path, crs=None if kind == "rpcs" else "EPSG:4326", **{kind: placement})
    length, _, heading = place.measure(boxes_to_corners([100, 100, 40, 10, 0]))
    assert (length[0], heading[0]) == pytest.approx((40 * 1.1132, 90), abs=0.01)
    pixels = place.to_pixels(np.array([[179.9995, 0], [-179.9995, 0], [180.0005, 0]]))
    np.testing.assert_allclose(pixels, [[50, 100], [150, 100], [150, 100]], atol=0.01)


def test_web_mercator_runs_on_across_the_antimeridian(tmp_path):
    project = pyproj.Transformer.from_crs(4326, 3857, always_xy=True).transform
    place = georeference(tmp_path, Affine(1, 0, project(180, 0)[0] - 100, 0, -1, 100), "EPSG:3857")
    pixel = place.to_pixels(np.array(project(-179.9995, 0)))
    np.testing.assert_allclose(pixel, [155.66, 100], atol=0.01)


def test_rpcs_place_an_image_at_their_own_mean_height(tmp_path):
    place = georeference(tmp_path, crs=None, rpcs=rpcs(15))
    corners = place.to_lonlat(np.array([[0.0, 0], [200, 200]]))
    np.testing.assert_allclose(corners, [[14.999, 0.001], [15.001, -0.001]], atol=1e-8)
    assert place.to_map(np.zeros((0, 4, 2))).shape == (0, 4, 2)
    assert place.resolution(200, 200) == pytest.approx(1.11, abs=0.01)


@pytest.mark.filterwarnings("ignore::rasterio.errors.TransformWarning")
def test_rpcs_that_cannot_be_solved_are_no_georeference(tmp_path):
    broken = rpcs(15)
    broken.line_num_coeff = broken.samp_num_coeff = [0.0] * 20
    assert georeference(tmp_path, crs=None, rpcs=broken) is None
