import pickle

import cv2
import numpy as np
import pyproj
import pytest
import rasterio
from rasterio import Affine
from rasterio.warp import calculate_default_transform, reproject

from aerodet.data.generated import generate_scene
from aerodet.geometry import Objects
from aerodet.scenes.neighbours import group_scenes, shared_ground
from aerodet.scenes.scene import Header, Scene
from aerodet.scenes.tiles import Window, tile_grid
from tests.rasters import UTM, at, write_raster

GROUND = generate_scene(np.random.default_rng(0), 400, 400, 30)[0]
LATER = generate_scene(np.random.default_rng(0), 400, 400, 0)[0]  # the objects have left

DISTORTED = {
    "degrees": ("EPSG:4326", Affine(3e-6, 0, 20, 0, -3e-6, 70)),
    "oblong": (UTM, at() @ Affine.scale(1, 2)),
    "sheared": (UTM, at() @ Affine.rotation(20) @ Affine.shear(25, 0)),
    "antimeridian": ("EPSG:4326", Affine(3e-6, 0, 179.9995, 0, -3e-6, -65)),
}


def scenes_of(paths, mode="auto"):
    return group_scenes({path: Header.read(path) for path in paths}, mode)


def members(paths, mode="auto"):
    return sorted(sorted(scene.members) for scene in scenes_of(paths, mode))


def cut(folder, pixels, size, overlap, name="{}_{}.tif"):
    return [
        write_raster(folder / name.format(x0, y0), pixels[y0:y1, x0:x1], at(x0, y0))
        for x0, y0, x1, y1 in tile_grid(400, 400, size, overlap)
    ]


def read(scene, *window):
    with scene.open() as reader:
        return reader.read(*window)


def test_square_pixels_are_left_as_they_are(tmp_path):
    scene = Scene.of(write_raster(tmp_path / "a.tif", GROUND, at() @ Affine.rotation(30)))
    assert scene.as_stored
    np.testing.assert_array_equal(read(scene), GROUND)
    np.testing.assert_array_equal(read(Scene.of(GROUND)), GROUND)


@pytest.mark.parametrize("kind", DISTORTED)
def test_a_square_of_the_scene_is_a_square_on_the_ground(tmp_path, kind):
    crs, transform = DISTORTED[kind]
    scene = Scene.of(write_raster(tmp_path / "a.tif", GROUND, transform, crs))
    stored = scene.to_raster(np.array([[10.0, 10], [110, 10], [10, 110]]))
    lon, lat = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(
        *(transform @ stored.T)
    )
    lengths = pyproj.Geod(ellps="WGS84").line_lengths(np.r_[lon, lon[0]], np.r_[lat, lat[0]])
    assert lengths == pytest.approx(100 * scene.resolution * np.array([1, 2**0.5, 1]), rel=0.005)


@pytest.mark.parametrize("shrink", [0.5, 1, 3])
@pytest.mark.parametrize("kind", DISTORTED)
def test_a_spot_shows_where_its_label_goes(tmp_path, kind, shrink):
    y, x = np.mgrid[:400, :400] + 0.5
    spot = (255 * np.exp(-((x - 211) ** 2 + (y - 143) ** 2) / 200)).astype(np.uint8)
    scene = Scene.of(write_raster(tmp_path / "a.tif", spot, *DISTORTED[kind][::-1]))
    centre = scene.from_raster(np.array([211.0, 143]))
    x0, y0 = (centre - (55, 62)).astype(int).tolist()
    moments = cv2.moments(read(scene, Window(x0, y0, x0 + 120, y0 + 120), shrink)[..., 0])
    seen = (np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5) * shrink + (x0, y0)
    np.testing.assert_allclose(seen, centre, atol=0.1)


@pytest.mark.parametrize(("size", "overlap"), [(100, 0), (130, 40), (200, 150)])
def test_the_parts_of_a_raster_read_as_the_whole(tmp_path, size, overlap):
    (scene,) = scenes_of(cut(tmp_path, GROUND, size, overlap))
    scene = pickle.loads(pickle.dumps(scene))
    np.testing.assert_array_equal(read(scene), GROUND)
    np.testing.assert_array_equal(read(scene, Window(90, 70, 250, 230)), GROUND[70:230, 90:250])
    assert sorted(scene.windows(160, 64)) == sorted(tile_grid(400, 400, 160, 64))


def test_16_bit_parts_share_one_value_range(tmp_path):
    deep = GROUND.astype(np.uint16) * 8
    deep[:, :200] //= 2
    (scene,) = scenes_of(cut(tmp_path, deep, 200, 0))
    assert np.corrcoef(read(scene).ravel(), deep.ravel())[0, 1] > 0.999


@pytest.mark.parametrize("fill", [0, 255])
def test_a_neighbour_shows_through_a_collar(tmp_path, fill):
    left, right = GROUND[:, :350].copy(), GROUND[:, 50:].copy()
    left[:, 210:] = right[:, :140] = fill
    paths = write_raster(tmp_path / "a.tif", left), write_raster(tmp_path / "b.tif", right, at(50))
    (scene,) = scenes_of(paths)
    np.testing.assert_array_equal(read(scene), GROUND)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_neighbours_in_other_coordinate_systems_join(tmp_path):
    left = write_raster(tmp_path / "a.tif", GROUND[:, :300])
    with rasterio.open(write_raster(tmp_path / "utm.tif", GROUND[:, 100:], at(100))) as file:
        transform, width, height = calculate_default_transform(UTM, 4326, 300, 400, *file.bounds)
        warped = np.zeros((3, height, width), np.uint8)
        source = rasterio.band(file, [1, 2, 3])
        reproject(source, warped, dst_transform=transform, dst_crs="EPSG:4326", resampling=1)
    right = write_raster(tmp_path / "b.tif", warped.transpose(1, 2, 0), transform, "EPSG:4326")
    (scene,) = scenes_of([left, right])
    x, y = scene.from_raster(np.zeros(2), left).round().astype(int).tolist()
    assert np.abs(read(scene, Window(x, y, x + 400, y + 400)) - GROUND.astype(int)).mean() < 4


def test_neighbours_on_a_sites_own_grid_join(tmp_path):
    site = 'LOCAL_CS["site",UNIT["metre",1]]'
    paths = [
        write_raster(tmp_path / f"{x}.tif", GROUND[:, x : x + 200], at(x), site) for x in (0, 200)
    ]
    (scene,) = scenes_of([*paths, write_raster(tmp_path / "utm.tif", GROUND)])[:1]
    np.testing.assert_array_equal(read(scene), GROUND)


def test_each_object_goes_to_one_raster_in_its_own_pixels(tmp_path):
    paths = cut(tmp_path, GROUND, 220, 40)
    boxes = [(195, 50, 40, 10, 0), (205, 300, 40, 10, 0), (401, 399, 40, 10, 0)]
    found = scenes_of(paths)[0].split(Objects.from_boxes(boxes, "car"))
    assert [found[path].boxes[:, :2].round(6).tolist() for path in paths] == [
        [[195, 50]],
        [],
        [],
        [[25, 120], [221, 219]],
    ]


def test_only_ground_with_rasters_is_tiled(tmp_path):
    part = GROUND[:100, :100]
    paths = [write_raster(tmp_path / f"{n}.tif", part, at(100 * n, 100 * n)) for n in range(9)]
    (scene,) = scenes_of(paths)
    assert scene.windows(100, 0) == [Window(n, n, n + 100, n + 100) for n in range(0, 900, 100)]


@pytest.mark.parametrize("overlap", [0, 40])
@pytest.mark.parametrize("names", [("a/{}_{}.tif", "b/{}_{}.tif"), ("{}_{}_a.tif", "{}_{}_b.tif")])
def test_two_dates_stay_two_scenes(tmp_path, overlap, names):
    size = 200 + overlap // 2
    first = cut(tmp_path, GROUND, size, overlap, names[0])
    second = cut(tmp_path, LATER, size, overlap, names[1])[:3]
    assert members(first + second) == sorted([sorted(first), sorted(second)])
    assert len(members(first + second, "all")) == 1
    assert len(members(first + second, "none")) == 7
    assert len(members(first + second, "folder")) == len({path.parent for path in first + second})


def test_a_crop_or_a_darker_recompressed_copy_is_no_other_date(tmp_path):
    paths = [
        write_raster(tmp_path / "a.tif", GROUND),
        write_raster(tmp_path / "b.tif", GROUND[50:150, 60:200], at(60, 50)),
        write_raster(
            tmp_path / "c.tif", GROUND[:300] // 4 * 3, compress="jpeg", photometric="ycbcr"
        ),
    ]
    assert members(paths) == [paths]


def test_other_objects_on_part_of_the_ground_or_one_footprint_mean_another_date(tmp_path):
    first = write_raster(tmp_path / "a.tif", GROUND)
    for pixels, x in (LATER[:, 200:], 200), (GROUND, 0):
        assert len(members([first, write_raster(tmp_path / "b.tif", pixels, at(x))])) == 2


@pytest.mark.parametrize(
    ("names", "tags", "are_dates"),
    [
        (("may/site", "june/site"), "", True),
        (("site_2021", "site_2023"), "", True),
        (("20240501_a", "20240502_a"), "", True),
        (("a_01.05.2024", "a_02.05.2024"), "", True),
        (("North May", "South June"), "", True),
        (("a", "b"), ("2024:05:01 10:00:00", "2024:06:01 10:00:00"), True),
        (("a", "b"), ("2024:05:01 10:00:00", "2024:05:01 10:20:00"), False),
        (("2024-05-01_strip1", "2024-05-01_strip2"), "", False),
        (("marina", "junction"), "", False),
    ],
)
def test_a_small_overlap_separates_only_rasters_that_are_dated_apart(
    tmp_path, names, tags, are_dates
):
    paths = [tmp_path / f"{name}.tif" for name in names]
    for right, expected in (LATER, 1 + are_dates), (GROUND, 1):
        write_raster(paths[0], GROUND[:, :225])
        write_raster(paths[1], right[:, 175:], at(175))
        for path, tag in zip(paths, tags, strict=False):
            with rasterio.open(path, "r+") as file:
                file.update_tags(TIFFTAG_DATETIME=tag)
        assert len(members(paths)) == expected


def test_shared_ground_spans_dates_and_the_antimeridian(tmp_path):
    def raster(name, pixels, longitude):
        transform = Affine(1e-5, 0, longitude, 0, -1e-5, 10)
        return write_raster(tmp_path / f"{name}.tif", pixels, transform, "EPSG:4326")

    paths = {
        "west": raster("west", GROUND, 179.996),
        "far": raster("far", GROUND, 179.99),
        "east": raster("east", GROUND, -180),
        "later": raster("later", LATER, -180),
        "plain": tmp_path / "plain.png",
    }
    cv2.imwrite(str(paths["plain"]), GROUND)
    assert shared_ground(paths) == [["west", "east", "later"], ["far"], ["plain"]]
    (scene,) = scenes_of([paths["west"], paths["east"]])
    assert scene.width == pytest.approx(800, rel=0.02)


def test_a_broken_raster_is_named_and_the_others_are_read(tmp_path):
    paths = cut(tmp_path, GROUND, 200, 0)
    (scene,) = scenes_of(paths)
    paths[2].write_bytes(paths[2].read_bytes()[:50_000])
    with scene.open() as reader:
        np.testing.assert_array_equal(reader.read()[:, 200:], GROUND[:, 200:])
    assert list(reader.failures) == [paths[2]]
