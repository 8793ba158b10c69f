"""Tiny and oriented object detection in aerial images, on Detectron2."""

import os
from importlib import import_module
from typing import Any

__version__ = "0.4.0"

# Otherwise ONNX Runtime reports its use to Microsoft. It reads this once, when it is first loaded.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    """Resolve `load`, `train`, `geometry` and `errors` on first use, so importing stays cheap."""
    if name in ("load", "train"):
        return getattr(import_module("aerodet.api"), name)
    if name in ("geometry", "errors"):
        return import_module(f"aerodet.{name}")
    raise AttributeError(f"module 'aerodet' has no attribute {name!r}")
