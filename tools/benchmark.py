#!/usr/bin/env python
"""Time a model's fast path against its plain path, in one run, and print a Markdown table.

python tools/benchmark.py igoformer --size 1024
python tools/benchmark.py qodetr --size 800 --train

Both paths have the same random weights and see the same generated scene. They take turns, so that
a change in the machine's load falls on all alike, and each figure is the median of its turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage
from tabulate import tabulate

from aerodet import api
from aerodet.data.catalog import to_instances
from aerodet.data.generated import generate_scene
from aerodet.data.mapper import to_tensor
from aerodet.engine.devices import build_model
from aerodet.engine.solver import build_optimizer
from aerodet.modeling.detector import has_bf16


def build_step(cfg: CfgNode, size: int, batch: int, train: bool) -> Callable[[], None]:
    """Return one step of inference or of training, from uint8 images on the host."""
    torch.manual_seed(0)
    model = build_model(cfg).train(train)
    pixels, objects = generate_scene(np.random.default_rng(0), size, size, 30)
    labels = to_instances(objects, sorted(set(objects.classes)), (size, size), cfg.MODEL.ORIENTED)
    inputs = [{"image": to_tensor(pixels), "instances": labels}] * batch
    optimizer = build_optimizer(cfg, model)

    def step() -> None:
        with torch.set_grad_enabled(train):
            outputs = model(inputs)
        if train:
            optimizer.zero_grad()
            torch.stack(list(outputs.values())).sum().backward()
            optimizer.step()
        if cfg.MODEL.DEVICE != "cpu":
            torch.cuda.synchronize()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="a model name or a config file")
    parser.add_argument("--size", type=int, default=1024, help="the side of the images")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--train", action="store_true", help="time training, not inference")
    args = parser.parse_args()

    paths = {"plain, fp32": (False, "fp32"), "fast, fp32": (True, "fp32")}
    device = torch.device(api.default_config().MODEL.DEVICE)
    if has_bf16(device):
        paths["fast, bf16"] = True, "bf16"
    steps = {}
    for name, (fast, precision) in paths.items():
        settings = ["MODEL.FAST_PATH", fast, "MODEL.PRECISION", precision, "MODEL.TIMM.WEIGHTS", ""]
        steps[name] = build_step(
            api.get_config(args.model, settings), args.size, args.batch, args.train
        )

    times: dict[str, list[float]] = {name: [] for name in steps}
    with EventStorage():
        for _ in range(2 + args.turns):
            for name, step in steps.items():
                began = time.perf_counter()
                step()
                times[name].append(time.perf_counter() - began)
    rates = {name: args.batch / statistics.median(turns[2:]) for name, turns in times.items()}
    rows = [(name, rate, rate / rates["plain, fp32"]) for name, rate in rates.items()]
    task = "training" if args.train else "inference"
    print(f"{args.model}, {task}, {args.size} px, batch {args.batch}, {device}")
    print(tabulate(rows, ["Path", "Images/s", "Times plain"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
