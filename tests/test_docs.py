"""The manual's commands and examples run, page by page and in order, with every model shrunk."""

import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from detectron2.data import DatasetCatalog, MetadataCatalog

from aerodet import api
from aerodet.config import flatten, merge_overrides
from aerodet.data.benchmarks import BENCHMARKS
from aerodet.data.catalog import register
from aerodet.data.generated import generate_scene
from aerodet.engine.trainer import Trainer
from qodetr import add_qodetr_config
from tests import miniatures
from tests.models import tiny_settings

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    page.relative_to(ROOT).as_posix()
    for pattern in ("*.md", "docs/**/*.md", "datasets/*.md", "projects/*/*.md")
    for page in ROOT.glob(pattern)
)
SHRUNK = tiny_settings(SOLVER__MAX_ITER=1, SOLVER__IMS_PER_BATCH=1, MODEL__IGOFORMER__ROI_SIZE=2)
# Setting up is tried by `.ci/run`, and several processes by the engine's tests.
NOT_RUN = "make", "pip", "conda", "export", "torchrun"
# These take hours, so they only read their arguments. They have tests of their own.
DRY = {"benchmark.py": ["--infer", "--train", "--out", "dry.md"], "study.py": ["--table"]}


@pytest.fixture(scope="module")
def files(tmp_path_factory, scenes):
    """What the pages take for granted."""
    root = tmp_path_factory.mktemp("docs")
    miniatures.write_all(root / "datasets")
    for name in "my_data", "hit_uav", "nwpu_vhr10", "DOTA":
        shutil.copytree(scenes, root / name)
    for kind in "images", "labelTxt":
        (root / "split_ss_dota/val" / kind).mkdir(parents=True)
        for file in (scenes / "val" / kind).iterdir():
            patch = f"{file.stem}__1024__0___0{file.suffix}"
            shutil.copy(file, root / "split_ss_dota/val" / kind / patch)
    crs, transform = miniatures.UTM
    layout = {"width": 128, "height": 128, "count": 3, "dtype": "uint8"}
    with rasterio.open(root / "scene.tif", "w", crs=crs, transform=transform, **layout) as file:
        file.write(generate_scene(np.random.default_rng(0), 128, 128, 5)[0].transpose(2, 0, 1))
    field = shapely.to_wkb([shapely.box(*rasterio.transform.array_bounds(128, 64, transform))])
    pyogrio.raw.write(root / "fields.geojson", field, [], [], crs=crs, geometry_type="Polygon")
    (root / "folder_of_scenes").mkdir()
    shutil.copy(root / "scene.tif", root / "folder_of_scenes")
    api.train(scenes, root / "runs/first", "igoformer-small", overrides=SHRUNK)
    shutil.copy(root / "runs/first/model.safetensors", root)
    return root


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Several pages have the same slow export, which is run once."""
    return tmp_path_factory.mktemp("exported") / "model.onnx"


@pytest.fixture
def desk(files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    for name in "configs", "projects", "tools":
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path / "datasets"))
    for benchmark in BENCHMARKS.values():
        register(benchmark.name, benchmark.read, protocol=benchmark.protocol)
    build, get_config = Trainer.__init__, api.get_config

    def build_shrunk(self, cfg, **options):
        add_qodetr_config(cfg)
        merge_overrides(cfg, SHRUNK)
        build(self, cfg, **options)

    monkeypatch.setattr(Trainer, "__init__", build_shrunk)
    monkeypatch.setattr(api, "get_config", lambda name, more=(): get_config(name, [*more, *SHRUNK]))
    monkeypatch.setattr("aerodet.training._fail", lambda *_: None)  # one step learns nothing
    for catalog in DatasetCatalog, MetadataCatalog:  # two pages register the same data
        monkeypatch.setattr(catalog, "data", dict(catalog.data))
    monkeypatch.setattr("detectron2.utils.logger.setup_logger", lambda *_, **__: None)


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_a_pages_examples_run(page, desk, exported, aerodet_command, monkeypatch):
    if any("--out runs/first" in text for _, text in blocks(page)):
        shutil.rmtree("runs/first")
    for language, text in blocks(page):
        if language == "python":
            exec(text, {})
        elif language == "yaml":
            Path("example.yaml").write_text(text)
            api.get_config("example.yaml")
        elif language != "text":
            for line in text.replace("\\\n", "").replace("--num-gpus 2", "").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                if arguments == ["export", "runs/first", "--out", "model.onnx"]:
                    if not exported.exists():
                        aerodet_command(*arguments)
                        shutil.move("model.onnx", exported)
                    shutil.copy(exported, "model.onnx")
                elif program == "aerodet":
                    aerodet_command(*arguments)
                elif program == "python":
                    script = Path(arguments[0])
                    monkeypatch.syspath_prepend(script.parent.resolve())
                    monkeypatch.setattr(sys, "argv", arguments + DRY.get(script.name, []))
                    runpy.run_path(str(script), run_name="__main__")
                else:
                    assert program in NOT_RUN


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_and_config_keys_exist(page):
    text = (ROOT / page).read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = Path(os.path.normpath((ROOT / page).parent / target)) if target else ROOT / page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    keys = [key for key, _ in flatten(api.default_config())]
    for named in re.findall(
        r"\b(?:MODEL|SOLVER|INPUT|TILES|TEST|DATALOADER)(?:\.[A-Z_0-9]+)+", text
    ):
        assert any(key.startswith(named) for key in keys), named
