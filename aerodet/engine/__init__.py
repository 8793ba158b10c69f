"""Detectron2's side of aerodet: building, training, saving and exporting models."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """Resolve `Trainer` on first use, so that loading a model does not import the trainer."""
    if name == "Trainer":
        return import_module("aerodet.engine.trainer").Trainer
    raise AttributeError(f"module 'aerodet.engine' has no attribute {name!r}")
