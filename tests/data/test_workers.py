import resource
import shutil
from types import SimpleNamespace

import pytest
import torch

from aerodet.data.loader import training_batches
from aerodet.data.workers import prepare_workers
from tests.models import tiny_config


@pytest.mark.parametrize(("free", "workers"), [(64, 0), (200, 2), (576, 8), (9000, 8)])
def test_workers_are_as_many_as_shared_memory_holds(free, workers, monkeypatch, caplog):
    # Three batches of 8 tiles of 3 MiB make 72 MiB a worker.
    cfg = tiny_config(
        "igoformer", DATALOADER__NUM_WORKERS=8, SOLVER__IMS_PER_BATCH=8, TILES__SIZE=1024
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free << 20))
    assert prepare_workers(cfg) == workers
    assert ("--shm-size" in caplog.text) == (workers < 8)


def test_a_batch_may_hold_more_tensors_than_the_shell_allows_open_files():
    cfg = tiny_config("igoformer", DATALOADER__NUM_WORKERS=1, SOLVER__MAX_ITER=1)
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, usual[1]))
    try:
        (batch,) = training_batches(cfg, [0], lambda _: [torch.ones(1) for _ in range(40)], 0)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
    assert sum(map(len, batch)) == 320
