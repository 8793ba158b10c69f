"""What a device can run beyond PyTorch's own operators."""

import os
import shutil
from functools import cache
from importlib.util import find_spec

import torch


@torch.compiler.assume_constant_result
def runs_triton(device: torch.device) -> bool:
    """Whether our kernels, and those that `torch.compile` writes, can be built for a device."""
    return _runs_triton(device)


@cache
def _runs_triton(device: torch.device) -> bool:
    suitable = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    # Triton builds its launcher with the host's C compiler, which slim containers lack.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(suitable and compiler and find_spec("triton"))
