"""Files and connections that break or change while a job needs them."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely

from aerodet import api
from aerodet.errors import AerodetError
from aerodet.scenes import remote
from tests.inference.test_job import NORTH_UP, read_with_gdal, write_scene
from tests.models import Blobs, stand_in
from tests.server import serving


def zero_from(path, share):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * share)].ljust(len(data), b"\0"))


def change_a_value(path):
    with closing(sqlite3.connect(path)) as file, file:
        for key, blob in file.execute("SELECT * FROM views WHERE length(found) > 200").fetchall():
            changed = blob[:166] + b"\x77" + blob[167:]
            file.execute("UPDATE views SET found = ? WHERE key = ?", [changed, key])


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_text("not a database" * 100),
        lambda path: path.write_bytes(path.read_bytes()[:5000]),
        lambda path: zero_from(path, 0.5),
        change_a_value,
    ],
)
def test_a_damaged_progress_file_does_not_stop_the_job(tmp_path, damage):
    scene, out = write_scene(tmp_path / "a.tif", size=(600, 200)), tmp_path / "found.gpkg"
    (bad := tmp_path / "b.tif").write_text("a failure keeps the progress file")
    api.predict(stand_in(Blobs()), [scene, bad], out)
    damage(progress := tmp_path / ".found.gpkg.progress")
    api.predict(stand_in(Blobs()), scene, out)
    assert [shape.centroid.coords[0] for shape in read_with_gdal(out)[0]] == [(500050, 3999975)]
    assert not progress.exists()


def test_a_raster_replaced_during_the_job_is_not_placed_by_its_old_georeference(tmp_path):
    scene, out = write_scene(tmp_path / "a.tif", size=(600, 200)), tmp_path / "found.gpkg"
    other = write_scene(
        tmp_path / "b.tif", NORTH_UP @ NORTH_UP.translation(200, 0), size=(601, 200)
    )

    def replace_it(*_):
        if other.exists():
            other.replace(scene)

    with pytest.raises(AerodetError, match="changed while"):
        api.predict(stand_in(Blobs()), scene, out, progress=replace_it)
    assert not out.exists()
    api.predict(stand_in(Blobs()), scene, out)
    assert read_with_gdal(out)[0][0].centroid.coords[0] == (500150, 3999975)


@pytest.fixture
def cog(tmp_path):
    scene = write_scene(tmp_path / "plain.tif", size=(2048, 2048))
    with rasterio.open(scene, "r+") as file:
        noise = np.random.default_rng(0).integers(80, size=(1, 2048, 2048), dtype=np.uint8)
        file.write(np.maximum(file.read(), noise))
    rasterio.shutil.copy(scene, tmp_path / "a.tif", driver="COG", blocksize=256)
    return tmp_path / "a.tif"


def test_an_area_of_a_remote_raster_fetches_a_small_part(cog):
    with serving(cog) as server:
        assert len(stand_in(Blobs()).predict(server.url, area=shapely.box(0, 0, 200, 200))) == 1
        assert server.sent.value < 0.05 * cog.stat().st_size


def test_a_dropped_connection_fails_its_scene_and_the_job_resumes(cog, tmp_path, monkeypatch):
    monkeypatch.setitem(remote.GDAL_SETTINGS, "GDAL_HTTP_MAX_RETRY", 0)
    local = write_scene(tmp_path / "b.tif", NORTH_UP @ NORTH_UP.translation(9000, 0))
    out, first, second = tmp_path / "found.gpkg", Blobs(), Blobs()
    with serving(cog) as server:
        server.limit.value = cog.stat().st_size // 3
        outcome = api.predict(stand_in(first, TEST__BATCH=1), [server.url, local], out)
        assert (list(outcome.failures), outcome.detections) == (["a"], 1)
        assert server.url in outcome.failures["a"]
        server.limit.value = 1 << 60
        outcome = api.predict(stand_in(second, TEST__BATCH=1), [server.url, local], out)
    assert (outcome.failures, outcome.detections) == ({}, 2)
    assert len(first.seen) > 10
    assert len(first.seen) + len(second.seen) == 9 * 9 + 1
