"""Which numbers a network computes in."""

import torch
from detectron2.config import CfgNode

from aerodet.config import choice

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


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
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """The context for a network. Box maths has no matrix product, so it stays in fp32."""
    dtype = number_type(device, precision)
    enabled = dtype != torch.float32
    # Inside a caller's own autocast, cached casts of the weights would outlive this call, and a
    # CUDA graph would go on reading them once they are freed.
    cache = torch.is_grad_enabled()
    return torch.autocast(device.type, dtype if enabled else None, enabled, cache)
