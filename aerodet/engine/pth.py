"""Detectron2's `.pth` checkpoints, read without running code.

One that aerodet exports also has the entry `aerodet`: the JSON header of a model file.
"""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aerodet.errors import AerodetError

SUFFIX = ".pth"

# A trainer's state may hold NumPy numbers, such as a best score.
_NUMBERS: list[Any] = [np.float64(0).__reduce__()[0], np.dtype]
_NUMBERS += [type(np.dtype(code)) for code in "fdil"]
# Older versions of Detectron2 saved these, which follow from the config.
_DERIVED = "pixel_mean", "pixel_std", "anchor_generator.cell_anchors"


def read_pth(path: Path) -> tuple[dict[str, Tensor], str | None]:
    """Return the weights in a checkpoint or a bare state dict, and aerodet's header if any."""
    try:
        with torch.serialization.safe_globals(_NUMBERS), warnings.catch_warnings(action="ignore"):
            content: Any = torch.load(path, "cpu", weights_only=True)
        weights = {
            name.removeprefix("module."): value.contiguous()
            for name, value in content.get("model", content).items()
            if not any(part in name for part in _DERIVED)
        }
    except Exception:  # a damaged archive or pickle can raise nearly anything
        raise AerodetError(
            f"{path} is damaged, or is not a checkpoint of tensors and plain values. Other Python "
            "objects are never loaded, because that could run code."
        ) from None
    return weights, content.get("aerodet")
