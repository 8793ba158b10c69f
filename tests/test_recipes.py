"""Each of the papers' configs runs from the benchmark's official layout to its result."""

import json
import runpy
import sys
import zipfile

import pytest
from detectron2.data import MetadataCatalog

from aerodet import api
from aerodet.config import CONFIGS, flatten
from aerodet.data.benchmarks import BENCHMARKS
from aerodet.data.catalog import register
from aerodet.engine.trainer import Trainer
from tests import miniatures
from tests.models import TINY, tiny_settings

RECIPES = [
    path.relative_to(CONFIGS).as_posix()
    for path in sorted(CONFIGS.glob("*/**/*.yaml"))
    if api.get_config(path).DATASETS.TRAIN
]
# The rest is shrunk, but what a row of a table switches is left as its config has it.
SHRUNK = {key: value for key, value in TINY.items() if key != "MODEL.IGOFORMER.NUM_GROUPS"} | {
    "MODEL.FPN.OUT_CHANNELS": 128,
    "MODEL.IGOFORMER.ROI_SIZE": 2,
    "SOLVER.MAX_ITER": 1,
    "SOLVER.IMS_PER_BATCH": 1,
}


@pytest.fixture(scope="module", autouse=True)
def benchmarks(tmp_path_factory):
    miniatures.write_all(root := tmp_path_factory.mktemp("datasets"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETECTRON2_DATASETS", str(root))
        for benchmark in BENCHMARKS.values():
            register(benchmark.name, benchmark.read, protocol=benchmark.protocol)
        yield


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_ends_in_its_report_or_submission(recipe, tmp_path):
    cfg = api.get_config(
        recipe, ["OUTPUT_DIR", str(tmp_path), *(x for p in SHRUNK.items() for x in p)]
    )
    trainer, (name,) = Trainer(cfg), cfg.DATASETS.TEST
    reports = trainer.train()
    assert len(trainer.classes) == cfg.MODEL.NUM_CLASSES
    if name in ("dota_v1_test", "dota_v1.5_test"):
        files = zipfile.ZipFile(tmp_path / "inference" / name / "submission.zip").namelist()
        assert sorted(files) == sorted(f"Task1_{name}.txt" for name in trainer.classes)
    else:
        assert reports[name].protocol.name == MetadataCatalog.get(name).protocol != "default"


def test_every_ablation_differs_from_its_base_only_in_the_papers_switches():
    for folder, base, node in [
        ("igoformer", "ablations/full.yaml", "MODEL.IGOFORMER."),
        ("qodetr", "r50_dior_12ep.yaml", "MODEL.QODETR."),
    ]:
        full = dict(flatten(api.get_config(f"{folder}/{base}")))
        for path in (CONFIGS / folder / "ablations").glob("*.yaml"):
            changed = [key for key, value in flatten(api.get_config(path)) if value != full[key]]
            assert all(key.startswith(node) for key in changed), path
            assert changed or path.stem in ("full", "table5_qpg_gd_qcr"), path


def test_train_net_trains_and_then_evaluates(tmp_path, monkeypatch, pytestconfig):
    def train_net(*flags):
        settings = tiny_settings(OUTPUT_DIR=tmp_path, SOLVER__MAX_ITER=1, SOLVER__IMS_PER_BATCH=1)
        config = str(CONFIGS / "qodetr" / "r50_dior.yaml")
        monkeypatch.setattr(
            sys, "argv", ["-", "--config-file", config, *flags, *map(str, settings)]
        )
        runpy.run_path(str(pytestconfig.rootpath / "tools" / "train_net.py"), run_name="__main__")

    monkeypatch.setattr("detectron2.utils.logger.setup_logger", lambda *_, **__: None)
    train_net()
    # An untrained model scores 0 whatever its weights, so compare its detections.
    results = tmp_path / "inference" / "dior_test" / "coco_results.json"
    trained = json.loads(results.read_text())
    assert len({detection["score"] for detection in trained}) > 10
    results.unlink()
    train_net("--eval-only")
    assert json.loads(results.read_text()) == trained
    with pytest.raises(SystemExit, match="finished run"):
        train_net()
