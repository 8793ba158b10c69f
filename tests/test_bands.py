"""A model with extra bands, from its data to its export."""

import shutil

import numpy as np
import pytest
import rasterio
import torch
from PIL import Image

from aerodet import api
from aerodet.data.augmentation import build_augmentations
from aerodet.data.cutting import Tile
from aerodet.data.mapper import TileMapper
from aerodet.data.tile_cache import TileCache
from aerodet.engine.model_file import ModelFile
from aerodet.errors import AerodetError
from aerodet.geometry.objects import Objects
from aerodet.modeling.backbone import TimmBackbone
from aerodet.scenes.raster import Raster
from aerodet.scenes.tiles import Window
from tests.rasters import at, write_raster

BANDS = 1, 2, 3, 4, 5
QUICK = ["MODEL.TIMM.WEIGHTS", "", "SOLVER.MAX_ITER", 2, "TILES.SIZE", 128, "MODEL.DEVICE", "cpu"]


@pytest.fixture(scope="module")
def data(scenes, tmp_path_factory):
    """Red and green are there again as bands 4 and 5, in other units."""
    folder = shutil.copytree(scenes, tmp_path_factory.mktemp("bands") / "data")
    for number, path in enumerate(sorted(folder.glob("*/images/*.tif"))):
        pixels = np.asarray(Image.open(path))[..., [0, 1, 2, 0, 1]]
        place = at() @ rasterio.Affine.translation(1000 * number, 0)
        write_raster(path, pixels * np.float32([10, 10, 10, 0.01, 100]), place)
    return folder


@pytest.fixture(scope="module")
def run(data):
    api.train(data, data.parent / "run", "igoformer-tiny", bands=BANDS, overrides=QUICK)
    return data.parent / "run"


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("test_resnet", {}),
        ("test_convnext", {}),
        ("mobilenetv4_conv_small", {"blocks": 12, "stem_channels": 16}),
    ],
)
def test_a_backbone_starts_out_giving_what_it_gave_on_rgb(name, more):
    images, outputs = torch.randn(1, 5, 64, 64), []
    for channels in 3, 5:
        torch.manual_seed(0)
        options = {"freeze_norms": True, "fold_norms": True, "channels": channels} | more
        outputs.append(TimmBackbone(name=name, **options).eval()(images[:, :channels]))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("warp", [True, False])
def test_extra_channels_move_with_the_picture_and_keep_their_values(warp):
    pixels = np.random.default_rng(0).integers(1, 255, (64, 64, 3), np.uint8)
    keys = ["INPUT.WARP", warp, "INPUT.TURNS", "any", "INPUT.SCALE_RANGE", (0.6, 0.8)]
    cfg = api.get_config("igoformer-tiny", [*keys, "INPUT.COLOR_JITTER", 0.3])

    def augmented(image, steps):
        np.random.seed(1)
        return TileMapper(classes=[], augmentations=steps).augment(image, Objects.empty())[0]

    steps = build_augmentations(cfg)[:-1]
    six = augmented(np.dstack([pixels, pixels]), steps).astype(int)
    assert np.abs(six[..., :3] - augmented(pixels, steps)).max() <= 3
    assert np.abs(six[..., 3:] - augmented(pixels, steps[:-1])).max() <= 1


def test_the_tile_cache_keeps_every_channel():
    tiles = [Tile(name, Window(0, 0, 64, 64), Objects.empty()) for name in "ab"]
    pixels = np.random.default_rng(0).integers(0, 255, (2, 64, 64, 5), np.uint8)
    cache = TileCache(tiles, channels=5)
    for tile, own in zip(tiles, pixels, strict=True):
        cache.get(tile, lambda _, own=own: own)
    assert (np.stack([cache.get(tile, None) for tile in tiles]) == pixels).all()


def test_the_model_keeps_its_bands_and_learns_from_them(run, data):
    model = api.load(run, "cpu")
    assert model.settings.bands == BANDS
    assert model.settings.value_range[1::2] == pytest.approx([2000] * 3 + [2, 20000], rel=0.25)
    stem = next(v for v in ModelFile.open(run).tensors("model").values() if v.shape[1:2] == (5,))
    assert stem[:, 3:].abs().amax((0, 2, 3)).min() > 0
    image = data / "val/images/scene000.tif"
    found = model.predict(image, 0)
    with Raster(image, **model.settings.raster_options) as raster:
        assert model.predict(raster.read(), 0).scores == pytest.approx(found.scores)
    assert found.picture().mode == "RGB"
    with pytest.raises(AerodetError, match=r"trained on 5 bands, but .* names 3"):
        api.load(run, "cpu", ["INPUT.BANDS", "1,2,3", "INPUT.VALUE_RANGE", ()])


def test_the_commands_take_the_bands(run, data, scenes, tmp_path, aerodet_command):
    assert "--bands can add 4,5" in aerodet_command("check", data)
    assert "band 5" in aerodet_command("check", data, "--bands", "1,2,3,5")
    assert "has no band 6" in aerodet_command("check", data, "--bands", "1,6", status=1)
    rgb = scenes / "val/images/scene000.tif"
    failed = aerodet_command("predict", run, rgb, "--out", tmp_path / "a.csv", status=1)
    assert "has no band 4" in failed
    aerodet_command("predict", run, data / "val", "--to", "label-studio", "--out", tmp_path / "ls")
    assert {Image.open(path).mode for path in tmp_path.glob("ls/previews/**/*.jpg")} == {"RGB"}


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_patches_keep_the_values(data, tmp_path, aerodet_command):
    aerodet_command("split", data / "val", "--out", tmp_path, "--size", 256, "--bands", "5,4")
    with (
        rasterio.open(min(tmp_path.glob("**/images/*.tif"))) as patch,
        rasterio.open(data / "val/images/scene000.tif") as scene,
    ):
        assert (patch.read()[:, :128, :128] == scene.read([5, 4])).all()
        assert np.isnan(patch.read()[:, 128:]).all()


def test_fine_tuning_can_change_the_bands(run, data, tmp_path):
    api.train(data, tmp_path, weights=run, bands=(1, 2, 3, 5), overrides=QUICK)
    before, after = (api.load(folder, "cpu").settings for folder in (run, tmp_path))
    assert after.value_range == before.value_range[:6] + before.value_range[8:]
