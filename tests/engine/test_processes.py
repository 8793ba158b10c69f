import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

from aerodet import api
from aerodet.cli import main
from aerodet.engine import processes, trainer
from aerodet.engine.model_file import ModelFile
from tests.engine.test_survival import join, run
from tests.models import Blobs, tiny_settings
from tests.planning.ground import write_site
from tests.planning.test_planned_runs import LABELS, SMALL, trained_area

LEAVING = """
import weakref
import torch
from detectron2.utils import comm
import aerodet.training  # first, as in training: parts of PyTorch keep the group they see on import
from aerodet.engine.processes import torchrun_group

with torchrun_group("cpu"):
    group = weakref.ref(torch.distributed.group.WORLD)
    assert comm.all_gather(comm.get_rank()) == [0, 1]
    cycle = [torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))]
    cycle.append(cycle)
    del cycle
assert group() is None
"""


def test_no_group_is_left_to_abort_a_process_as_it_exits(tmp_path):
    (script := tmp_path / "leave.py").write_text(LEAVING)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    done = subprocess.run([*launcher, "--local-addr=127.0.0.1", script], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def as_launched(rank, port, log, arguments):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ.update(TORCHELASTIC_RUN_ID="test", TORCHELASTIC_RESTART_COUNT="0")
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True")
    torch.set_num_threads(1)
    processes._SECONDS_TO_EXPLAIN = 0
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    main([*map(str, arguments), "--device", "cpu"])


def launch(log, *arguments):
    """Start a command twice as torchrun does, but without the time that imports take."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    codes = run(*[(as_launched, rank, str(store.port), log, arguments) for rank in range(2)])
    return codes, log.read_text()


def plan_and_train(rank, count, site, out, length):
    """A stand-in detector finds the white boxes, so the survey and the thresholds have a result."""
    join(rank, count, out)
    torch.set_num_threads(1)
    build = trainer.build_predictor
    trainer.build_predictor = lambda cfg, _, classes: build(cfg, Blobs(), classes)
    steps = {} if length else {"SOLVER__MAX_ITER": 5, "TEST__EVAL_PERIOD": 3}
    if length:  # each process measures another speed
        trainer.Trainer.seconds_per_step = lambda *_: 50 + 50 * rank
    settings = tiny_settings(**SMALL | steps | {"SOLVER__IMS_PER_BATCH": 2})
    report = api.train(site, out, "igoformer-small", overrides=settings, minutes=length)
    assert (report is not None) == (rank == 0)


def test_a_planned_run_in_two_processes_ends_as_in_one(tmp_path):
    site = write_site(tmp_path / "site", 500, LABELS, LABELS)
    for name, count, minutes in ("one", 1, None), ("two", 2, None), ("timed", 2, 12):
        shared = count, site, tmp_path / name, minutes
        assert set(run(*[(plan_and_train, rank, *shared) for rank in range(count)])) == {0}
    one, two, timed = (ModelFile.open(tmp_path / name).config for name in ("one", "two", "timed"))
    assert trained_area(tmp_path / "two").bounds[2] > 450  # the survey has added background
    for key in "TEST.THRESHOLDS", "TEST.COUNT_ERROR", "TEST.PROVENANCE":
        assert two[key] and two[key] == one[key]
    first, second = (next(tmp_path.glob(f"{n}/inference/*/score.json")) for n in ("one", "two"))
    assert json.loads(first.read_text())["per_class"] == json.loads(second.read_text())["per_class"]
    assert timed["SOLVER.MAX_ITER"] <= 7  # 12 minutes at the slower one's 100 s a step


def test_evaluate_reports_once_what_one_process_does(overfitted, few_tiles, tmp_path):
    model, settings = overfitted("igoformer-small"), ["MODEL.PRECISION", "fp32"]
    alone = api.evaluate(api.load(model, "cpu", settings), few_tiles)
    flags = "--json", tmp_path / "score.json"
    codes, output = launch(tmp_path / "log", "evaluate", model, few_tiles, *flags, *settings)
    assert codes == [0, 0] and alone.mean("ap") > 0.5
    assert output.count(str(alone)) == output.count("This is training data") == 1


@pytest.mark.parametrize("split", ["train", "val"])
def test_one_processs_bad_image_stops_the_job_with_one_line(few_tiles, tmp_path, split):
    data = shutil.copytree(few_tiles, tmp_path / "data")
    image = data / split / "images/scene001.png"
    Image.open(sound := image.with_suffix(".tif")).save(image)
    sound.unlink()
    image.write_bytes(image.read_bytes()[:2000])  # only reading its pixels shows the damage
    flags = "--out", tmp_path / "run", "--model", "igoformer-small", "--batch", 2
    settings = tiny_settings(SOLVER__MAX_ITER=2, INPUT__MOSAIC=0, PLAN=False)
    codes, output = launch(tmp_path / "log", "train", data, *flags, *settings)
    (line,) = [line for line in output.splitlines() if image.name in line]
    assert codes == [1, 1] and line.startswith("Error: ")
    assert output.count("Training on 2 tiles") == 1 and "Traceback" not in output
