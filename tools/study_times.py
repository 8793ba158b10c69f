"""Timing a study's models on one CPU thread, in turns, and drawing accuracy against time."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import study_yolo
import torch
from detectron2.utils.events import EventStorage
from matplotlib.figure import Figure

from aerodet import api
from aerodet.engine.devices import build_model
from aerodet.engine.export import export_onnx
from aerodet.engine.torch_backend import build_predictor
from aerodet.engine.trainer import Trainer
from aerodet.inference.onnx_backend import Network
from aerodet.modeling.detector import QueryDetector
from aerodet.visualization.plotting import plain_style

Step = Callable[[], Any]

SIZES = 640, 1024
_CLASSES = 15  # as in DOTA
_YOLO_BATCH = 4


def in_turns(steps: Mapping[Any, Step], rounds: int) -> dict[Any, float]:
    """Return the median CPU seconds of each step, after a round of warming up."""
    torch.set_num_threads(1)
    seconds: dict[Any, list[float]] = {name: [] for name in steps}
    for _ in range(1 + rounds):
        for name, step in steps.items():
            began = time.process_time()
            step()
            seconds[name].append(time.process_time() - began)
    return {name: float(np.median(times[1:])) for name, times in seconds.items()}


def network_times(models: Iterable[str], folder: Path) -> dict[str, list[float]]:
    """Return each untrained model's milliseconds for a tile of each of `SIZES`, in fp32."""
    os.environ["OMP_NUM_THREADS"] = "1"  # for ONNX Runtime
    folder.mkdir(parents=True, exist_ok=True)
    steps = {(model, size): _inference(model, size, folder) for model in models for size in SIZES}
    seconds = in_turns(steps, 7)
    return {model: [1000 * seconds[model, size] for size in SIZES] for model, _ in steps}


def _inference(model: str, size: int, folder: Path) -> Step:
    """Use ONNX Runtime, or PyTorch for a model without an export. The ONNX files are kept."""
    pixels = np.random.default_rng(0).random((1, 3, size, size), np.float32)
    if study_yolo.is_yolo(model):
        if not (path := folder / f"{model}-{size}.onnx").exists():
            study_yolo.export_untrained(model, _CLASSES, size, path)
        return partial(Network(path, "cpu").run, pixels)
    if not (path := folder / f"{Path(model).stem}.onnx").exists():
        keys = {"DEVICE": "cpu", "PRECISION": "fp32", "ROI_HEADS.NUM_CLASSES": _CLASSES}
        cfg = api.get_config(model, [x for key in keys for x in (f"MODEL.{key}", keys[key])])
        network: Any = build_model(cfg).eval()
        if not isinstance(network, QueryDetector):
            # With random weights, every proposal would reach the last NMS in every class.
            network.roi_heads.box_predictor.test_score_thresh = 0.5
            image = torch.from_numpy(255 * pixels[0]).byte()
            return torch.no_grad()(partial(network, [{"image": image}]))
        export_onnx(build_predictor(cfg, network, list(map(str, range(_CLASSES)))), path)
    return partial(Network(path, "cpu").run, 255 * pixels)


def training_step(model: str, overrides: Sequence[Any], data: Path, out: Path) -> tuple[Step, int]:
    """Return one step of training on a CPU, and its number of samples. Ours includes loading."""
    out.mkdir(parents=True, exist_ok=True)
    if study_yolo.is_yolo(model):
        return study_yolo.training_step(model, _CLASSES, _YOLO_BATCH, out), _YOLO_BATCH
    local = ["MODEL.DEVICE", "cpu", "DATALOADER.NUM_WORKERS", 0, "OUTPUT_DIR", str(out)]
    api.use_folder(cfg := api.get_config(model, [*overrides, *local]), data)
    trainer = Trainer(cfg, overwrite=True)

    def step() -> None:
        with EventStorage() as trainer.storage:
            trainer.run_step()
        trainer.iter += 1

    return step, cfg.SOLVER.IMS_PER_BATCH


def draw(points: Mapping[str, Mapping[str, tuple[float, float]]], path: Path) -> None:
    """Draw a panel for each data set, from its rows' milliseconds and AP50."""
    names = list(dict.fromkeys(name for rows in points.values() for name in rows))
    with plain_style():
        figure = Figure((3 + 3 * len(points), 3.4), layout="constrained")
        panels = figure.subplots(1, len(points), sharey=True, squeeze=False)[0]
        marks = {}
        for axes, (data, rows) in zip(panels, points.items(), strict=True):
            for name, (milliseconds, score) in rows.items():
                number = names.index(name)
                style = {"marker": "osD^vP*X"[number % 8], "color": f"C{number}", "ls": ""}
                (marks[name],) = axes.plot(milliseconds, 100 * score, **style)
            axes.margins(x=0.25)
            axes.set(title=data, xscale="log", ylim=(-4, 100))
            axes.set_xlabel(f"Milliseconds per tile of {SIZES[0]} px, on one CPU thread")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" * (f"{x:g}"[0] in "25"))
            axes.grid(which="both", alpha=0.2)
        panels[0].set_ylabel("AP50")
        figure.legend(
            marks.values(), marks, loc="outside lower center", ncols=2 * len(points), frameon=False
        )
        figure.savefig(path, metadata={"Date": None})
