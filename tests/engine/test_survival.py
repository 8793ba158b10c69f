"""Runs that are killed, run out of room, or are shared among processes."""

import json
import multiprocessing
import os
import random
import resource
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from aerodet import api
from aerodet.data.generated import write_scenes
from aerodet.engine import model_file
from aerodet.engine.model_file import ModelFile
from aerodet.engine.trainer import Trainer
from aerodet.errors import AerodetError
from tests.models import tiny_config

# Each child is forked from a server that has done the slow imports.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.models", "torch._dynamo", "torch.utils.tensorboard"])
PERIOD = 3
PLAN = {
    "SOLVER__MAX_ITER": 66,
    "SOLVER__IMS_PER_BATCH": 1,
    "SOLVER__CHECKPOINT_PERIOD": PERIOD,
    "SOLVER__BASE_LR": 1e-3,
    "TEST__EVAL_PERIOD": 10,
    "MODEL__TIMM__FREEZE_NORMS": False,
    "INPUT__TURNS": "quarter",
    "INPUT__MOSAIC": 0.5,
    "SOLVER__AVERAGE_OVER": 0.2,
}


def trainer(scenes, out, name="igoformer-small", **more):
    torch.set_num_threads(1)
    cfg = tiny_config(name, OUTPUT_DIR=str(out), **PLAN | more)
    api.use_folder(cfg, scenes)
    return Trainer(cfg, resume=True)


def run(*jobs):
    """Run each `(function, *arguments)` in a process, all at once, and return the exit codes."""
    children = [PROCESSES.Process(target=job, args=arguments) for job, *arguments in jobs]
    for child in children:
        child.start()
    for child in children:
        child.join(300)
        child.kill()
    return [child.exitcode for child in children]


def finish(scenes, out):
    trainer(scenes, out).train()


def saved_steps(out):
    path = out / "checkpoint.safetensors"
    return ModelFile.open(path).training["steps"] if path.exists() else 0


@pytest.fixture(scope="module")
def unbroken(scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert run((finish, scenes, out)) == [0]
    return out


def assert_ends_as(unbroken, scenes, out):
    assert run((finish, scenes, out)) == [0]
    for name in "model.safetensors", "model_best.safetensors":
        assert (out / name).read_bytes() == (unbroken / name).read_bytes(), name
    assert {path.name for path in out.glob("*.safetensors")} == {
        path.name for path in unbroken.glob("*.safetensors")
    }


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_while_saving(tensors, path, metadata):
    save_file(tensors, path, metadata)
    os.truncate(path, random.randrange(path.stat().st_size))
    die()


def train_until_killed(scenes, out, life, reached):
    random.seed(life)

    def progress(what, done, _):
        if what.startswith("Training"):
            reached.value = done
            if done == 3 * life + 1 and life % 4 == 1:
                model_file.save_file = die_while_saving
            elif done == 3 * life + 1:
                threading.Timer(random.uniform(0, 0.15), die).start()
            elif done > 3 * life + 1 + PERIOD:
                time.sleep(60)

    running = trainer(scenes, out)
    running.progress = progress
    running.train()


def test_twenty_kills_each_cost_at_most_one_interval(scenes, tmp_path, unbroken):
    reached = PROCESSES.Value("i", lock=False)
    for life in range(20):
        assert run((train_until_killed, scenes, tmp_path, life, reached)) == [-signal.SIGKILL]
        assert reached.value - saved_steps(tmp_path) <= PERIOD
    assert_ends_as(unbroken, scenes, tmp_path)


def train_until_full(scenes, out, room):
    def progress(_, done, __):
        if done == 56:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    running = trainer(scenes, out)
    running.progress = progress
    with pytest.raises((AerodetError, OSError), match="too large"):
        running.train()


@pytest.mark.parametrize("room", [0, 100_000])
def test_a_full_disk_costs_at_most_one_interval(scenes, tmp_path, unbroken, room):
    assert run((train_until_full, scenes, tmp_path, room)) == [0]
    assert saved_steps(tmp_path) == 54
    assert_ends_as(unbroken, scenes, tmp_path)


def join(rank, processes, out):
    if processes > 1:
        meeting = (out.parent / f"{out.name}.store").as_uri()
        dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=processes)


def train_until_terminated(rank, processes, scenes, out):
    def progress(_, done, __):
        if done == 4 and rank == processes - 1:
            for loader in multiprocessing.active_children():  # as a cluster's scheduler does
                loader.terminate()
            signal.raise_signal(signal.SIGTERM)

    join(rank, processes, out)
    running = trainer(scenes, out, SOLVER__IMS_PER_BATCH=2, DATALOADER__NUM_WORKERS=2 - processes)
    running.progress = progress
    running.train()


@pytest.mark.parametrize("processes", [1, 2])
def test_sigterm_to_any_process_saves_and_stops_all(scenes, tmp_path, processes):
    jobs = [
        (train_until_terminated, n, processes, scenes, tmp_path / "a") for n in range(processes)
    ]
    assert run(*jobs) == [-signal.SIGTERM] * processes
    assert saved_steps(tmp_path / "a") == 4


def save_gradients(rank, processes, scenes, out, name, noise):
    join(rank, processes, out)
    plain = {"MODEL__IGOFORMER__NOISY_QUERIES": 0, "MODEL__QODETR__GROUP_DENOISING": False}
    plan = {"SOLVER__MAX_ITER": 3 if noise else 1, "SOLVER__IMS_PER_BATCH": 2, "INPUT__MOSAIC": 0}
    plan |= {"MODEL__TIMM__FREEZE_NORMS": True} | ({} if noise else plain)
    running = trainer(scenes, out, name, **plan)
    running.train()
    gradients = {k: p.grad for k, p in running.model.named_parameters() if p.grad is not None}
    save_file({key: value.contiguous() for key, value in gradients.items()}, out / f"rank{rank}")


@pytest.mark.parametrize("name", ["igoformer", "igoformer-small", "qodetr", "qodetr-small"])
def test_two_processes_one_without_objects_find_one_processs_gradient(tmp_path, name):
    """There is also only one scene to score, so that one process has none."""
    write_scenes(tmp_path / "data/train", 2, seed=1, size=96, count=4)
    write_scenes(tmp_path / "data/val", 1, seed=2, size=96, count=4)
    (tmp_path / "data/train/labelTxt/scene001.txt").write_text("")
    for out, processes, noise in ("one", 1, False), ("two", 2, False), ("noisy", 2, True):
        shared = processes, tmp_path / "data", tmp_path / out, name, noise
        assert set(run(*[(save_gradients, rank, *shared) for rank in range(processes)])) == {0}
    for rank in "rank0", "rank1":
        joint = load_file(tmp_path / "one/rank0")
        torch.testing.assert_close(load_file(tmp_path / "two" / rank), joint, atol=1e-5, rtol=0)
    one, two = (next(tmp_path.glob(f"{out}/inference/*/score.json")) for out in ("one", "two"))
    assert json.loads(one.read_text())["per_class"] == json.loads(two.read_text())["per_class"]
