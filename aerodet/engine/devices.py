"""Putting a model on its device, and a process in its group."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from detectron2 import modeling
from detectron2.config import CfgNode
from torch import nn

from aerodet.errors import AerodetError

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def build_model(cfg: CfgNode) -> nn.Module:
    """Detectron2's `build_model`, with plain messages for a wrong device or name."""
    name = cfg.MODEL.DEVICE
    present = ["cpu"] + ["cuda"] * torch.cuda.is_available()
    present += [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    if name not in present:
        raise AerodetError(f"There is no device '{name}'. This machine has: {', '.join(present)}.")
    registries = {
        cfg.MODEL.META_ARCHITECTURE: modeling.META_ARCH_REGISTRY,
        cfg.MODEL.BACKBONE.NAME: modeling.BACKBONE_REGISTRY,
    }
    for part, registry in registries.items():
        if part not in registry:
            raise AerodetError(f"'{part}' is not registered. Import the code that defines it.")
    if name == "cpu":
        _reuse_freed_memory()
    return modeling.build_model(cfg)


@contextmanager
def torchrun_group() -> Iterator[None]:
    """Join the other processes if `torchrun` started this one; otherwise do nothing."""
    if not dist.is_torchelastic_launched():
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def _reuse_freed_memory() -> None:
    """Make glibc keep freed blocks for the next tensor, as PyTorch's CUDA allocator does.

    By default it returns each large block to the kernel, and faulting the pages in again takes
    longer than most layers do.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_ARENA_MAX, 1)  # the arenas of other threads ignore the other two
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
