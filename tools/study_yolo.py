"""A study's YOLO rows, for which Ultralytics must be installed. It is no dependency of ours."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Any

import torch
import yaml
from PIL import Image

from aerodet import api
from aerodet.evaluation.report import Report

_SIZE = 640  # Ultralytics' default
# `amp` would fetch a model to check itself with, and is off on a CPU anyway.
_OPTIONS: dict[str, Any] = {"val": False, "amp": False, "plots": False, "exist_ok": True}


def is_yolo(model: str) -> bool:
    return model.startswith("yolo")


def _open(model: Any) -> Any:
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
    from ultralytics import YOLO

    return YOLO(model)


def _untrained(model: str, classes: int, folder: Path) -> Any:
    path = folder / f"{model}.yaml"
    path.write_text(yaml.safe_dump(_open(path.name).model.yaml | {"nc": classes}))
    return _open(path)


def train_and_score(
    model: str, settings: dict[str, Any], data: Path, folder: Path, workers: int | None
) -> tuple[Report, float]:
    """Train from random weights, and score the last epoch's ONNX file. Also return the seconds."""
    labels = api.convert(data, folder / "data", "yolo", overwrite=True).path
    options = _OPTIONS | ({} if workers is None else {"workers": workers})
    options |= {key.lower(): value for key, value in settings.items()}
    now = time.perf_counter if torch.cuda.is_available() else time.process_time
    options |= {"data": _without_val(labels.resolve()), "project": folder.resolve()}
    began = now()
    _open(f"{model}.yaml").train(name="train", **options)
    seconds = now() - began
    exported = _open(folder / "train/weights/last.pt").export(format="onnx", device="cpu")
    return api.evaluate(api.load(exported), resized_val(labels, folder / "resized")), seconds


def _without_val(data: Path) -> Path:
    """The trainer always ends by validating. Give it one training image, which takes no time."""
    (data / "one.txt").write_text(f"{min((data / 'train/images').iterdir())}\n")
    document = yaml.safe_load((data / "data.yaml").read_text()) | {"val": "one.txt"}
    (path := data / "training.yaml").write_text(yaml.safe_dump(document))
    return path


def resized_val(data: Path, out: Path) -> Path:
    """Copy the val split at the size at which YOLO sees it. Its labels are relative, so stay."""
    shutil.copytree(data / "val/labels", out / "val/labels", dirs_exist_ok=True)
    (out / "val/images").mkdir(exist_ok=True)
    for path in (data / "val/images").iterdir():
        with Image.open(path) as image:
            size = [round(side * _SIZE / max(image.size)) for side in image.size]
            resized = image.resize((size[0], size[1]), Image.Resampling.BILINEAR)
        resized.save(out / "val/images" / f"{path.stem}.bmp")
    names = yaml.safe_load((data / "data.yaml").read_text())["names"]
    (out / "data.yaml").write_text(yaml.safe_dump({"val": "val/images", "names": names}))
    return out


def export_untrained(model: str, classes: int, size: int, path: Path) -> None:
    """The graph is simplified and of one fixed size, as by default, and holds no NMS."""
    network = _untrained(model, classes, path.parent)
    with chdir(path.parent):  # where a model without a file is exported to
        Path(network.export(format="onnx", imgsz=size, device="cpu")).replace(path.name)


def training_step(model: str, classes: int, batch: int, folder: Path) -> Callable[[], Any]:
    """Return a forward and backward pass. It leaves out loading, augmentation and the optimiser."""
    network = _untrained(model, classes, folder).model.train()
    network.to(memory_format=torch.channels_last)
    from ultralytics.cfg import get_cfg

    network.args, owners = get_cfg(), torch.arange(batch).repeat_interleave(10).float()
    boxes = torch.tensor([0.5, 0.5, 0.05, 0.03, 0.5]) * (0.5 + torch.rand(len(owners), 5))
    images = torch.rand(batch, 3, _SIZE, _SIZE).contiguous(memory_format=torch.channels_last)
    inputs = {"img": images, "batch_idx": owners, "cls": 0 * owners[:, None], "bboxes": boxes}
    return lambda: network.loss(inputs)[0].sum().backward()
