"""What a device can run beyond PyTorch's own operators."""

import logging
import os
from functools import cache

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
    try:
        from aerodet.ops import gather_triton

        ones = torch.ones(1, 1, device=device)
        gather_triton.forward(ones, torch.zeros_like(ones, dtype=torch.int32), ones)
    except Exception as error:  # Triton may be missing, or lack a C compiler, headers or ptxas
        cause = str(error).strip().partition("\n")[0]
        logger.warning("Triton does not work here, so slower operators are used: %s", cause)
        return False
    return True
