"""What a device can run beyond PyTorch's own operators."""

import logging
import os
import shutil
import sys
from functools import cache
from pathlib import Path

import torch

logger = logging.getLogger(__name__)


@torch.compiler.assume_constant_result
def runs_triton(device: torch.device) -> bool:
    """Whether our kernels, and those that `torch.compile` writes, can be built for a device."""
    return _runs_triton(device)


@cache
def _runs_triton(device: torch.device) -> bool:
    if device.type != "cuda" or os.environ.get("AERODET_TRITON") == "0":
        return False
    if torch.cuda.get_device_capability(device) < (8, 0):  # the oldest that Triton supports
        return False
    locate_conda_tools(Path(sys.prefix))
    try:
        from aerodet.ops import gather_triton

        ones = torch.ones(1, 1, device=device)
        gather_triton.forward(ones, torch.zeros_like(ones, dtype=torch.int32), ones)
    except Exception as error:  # Triton may be missing, or lack a C compiler, headers or ptxas
        cause = str(error).strip().partition("\n")[0]
        logger.warning("Triton does not work here, so slower operators are used: %s", cause)
        return False
    return True


def locate_conda_tools(prefix: Path) -> None:
    """Tell conda-forge's Triton where its tools are, unless the user has.

    Unlike PyPI's, it does not include them. It searches the PATH, which in a notebook often lacks
    the environment, and for Blackwell cards it asks for a name that no package has. These are
    environment variables because `torch.compile` builds its kernels in other processes.
    """
    if not any(prefix.glob("conda-meta/triton-[0-9]*.json")):
        return
    tools = {"TRITON_PTXAS_PATH": "ptxas", "TRITON_PTXAS_BLACKWELL_PATH": "ptxas"}
    if not shutil.which("gcc"):
        tools["CC"] = "gcc"
    for variable, name in tools.items():
        if (path := prefix / "bin" / name).exists():
            os.environ.setdefault(variable, str(path))
