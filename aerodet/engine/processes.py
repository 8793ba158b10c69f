"""Putting a process in its group."""

import gc
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from detectron2.engine.launch import DEFAULT_TIMEOUT
from detectron2.utils import comm


@contextmanager
def torchrun_group(device: str | None = None) -> Iterator[None]:
    """Join the other processes if `torchrun` started this one; otherwise do nothing."""
    if not dist.is_torchelastic_launched():
        yield
        return
    warnings.filterwarnings("ignore", "TypedStorage")  # from Detectron2's `gather`
    on_gpu = torch.cuda.is_available() and device != "cpu"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=DEFAULT_TIMEOUT)
    try:
        yield
    except BaseException:
        if not on_gpu:  # NCCL would wait for the others, which are waiting for this process
            leave_group()
        raise
    leave_group()


def leave_group() -> None:
    """End this process's groups, if it has any, and their threads.

    A group's threads run until nothing refers to it. One that frees a tensor while Python exits
    aborts the process, and the launcher then kills the others, whatever they are writing.
    """
    if dist.is_initialized():
        comm._get_global_gloo_group.cache_clear()
        dist.destroy_process_group()
        gc.collect()  # a finished trainer's `DistributedDataParallel` is in a cycle
