"""The floating-point precision that a network computes in."""

import re

import torch
from detectron2.config import CfgNode

from aerodet.config import choice
from aerodet.torch_private import cpu_has_bf16

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The GTX 16 series and the cards with its chips, whose convolutions give NaN in fp16.
_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16|MX[45]50|\bT(4|5|6|10|12|20)[05]0\b")


def read_precision(cfg: CfgNode) -> str:
    """Return MODEL.PRECISION. On the plain path, "auto" is "fp32"."""
    precision = choice("MODEL.PRECISION", cfg.MODEL.PRECISION, ("auto", *_TYPES))
    return "fp32" if precision == "auto" and not cfg.MODEL.FAST_PATH else precision


def number_type(device: torch.device, precision: str = "auto") -> torch.dtype:
    """For "auto", return 16 bits only if the hardware has them. Emulating is slower than fp32."""
    if precision != "auto":
        return _TYPES[precision]
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        if major == 7 and not _WITHOUT_TENSOR_CORES.search(torch.cuda.get_device_name(device)):
            return torch.float16
        return torch.bfloat16 if major >= 8 else torch.float32
    native = device.type == "cpu" and cpu_has_bf16()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return a network's autocast context. Box maths has no matrix product, so it stays fp32."""
    dtype = number_type(device, precision)
    enabled = dtype != torch.float32
    # Inside a caller's own autocast, cached casts of the weights would outlive this call, and a
    # CUDA graph would go on reading them once they are freed.
    cache = torch.is_grad_enabled()
    return torch.autocast(device.type, dtype if enabled else None, enabled, cache)
