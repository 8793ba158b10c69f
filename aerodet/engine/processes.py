"""Putting a process in its group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist


@contextmanager
def torchrun_group(device: str | None = None) -> Iterator[None]:
    """Join the other processes if `torchrun` started this one; otherwise do nothing."""
    if not dist.is_torchelastic_launched():
        yield
        return
    on_gpu = torch.cuda.is_available() and device != "cpu"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()
