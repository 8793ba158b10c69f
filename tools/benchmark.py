#!/usr/bin/env python
"""Time a model's fast path, its plain path and the installed competitors in one run.

python tools/benchmark.py igoformer qodetr --out docs/speed/gpu.md
python tools/benchmark.py igoformer --size 512 --infer 1 --train --only fast

Each row runs in a process of its own, one after the other. Its throughput is from the median step,
and its warm-up is what the first steps took beyond that. YOLO26x-obb has rows if `ultralytics` is
installed, and Deformable DETR if `transformers` is. The exit status is 1 if a row fails.
"""

import argparse
import resource
import shlex
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from multiprocessing import get_context, set_forkserver_preload
from pathlib import Path
from typing import Any, NamedTuple

import torch
from contenders import PLAIN, Job, contenders
from detectron2.utils.events import EventStorage
from tabulate import tabulate
from torch.utils.flop_counter import FlopCounterMode

from aerodet import api
from aerodet.allocator import allow_tuning, reuse_freed_memory
from aerodet.errors import AerodetError
from aerodet.files import write_text
from aerodet.modeling.precision import number_type

_TITLES = "", "Images/s", "× plain", "Peak GiB", "Warm-up, s", "Parameters, M", "GMACs"
_FAILED = "(failed)"
_FORMATS = "", ".2f", ".2f", ".1f", ".1f", ".1f", ".0f"


class Measurements(NamedTuple):
    throughput: float
    memory: float
    warm_up: float
    parameters: float
    gmacs: float | None


def measure(job: Job, name: str, steps: int | None) -> Measurements:
    on_gpu = job.device.type == "cuda"
    # CUDA graphs are captured, and compiled regions generalised, within the first few steps.
    first, steps = (8, steps or 20) if on_gpu else (1, steps or 3)
    allow_tuning()
    reuse_freed_memory()  # for the competitors too
    torch.manual_seed(0)
    network, step = contenders(job)[name](job)
    times, gmacs = [], None
    # At step 0, a model would log statistics that it computes only periodically.
    with EventStorage(1), torch.set_grad_enabled(job.train):
        for _ in range(first + steps):
            began = time.perf_counter()
            step()
            if on_gpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        memory = torch.cuda.max_memory_reserved() / 2**30 if on_gpu else kib / 2**20
        # Compiled regions, graphs and fused kernels hide their FLOPs from the counter.
        if not job.train and not name.startswith("fast") and "graph" not in name:
            network.requires_grad_(False)  # or the counter fails on views of parameters
            with FlopCounterMode(display=False) as counter:
                step()
            gmacs = counter.get_total_flops() / 2e9 / job.batch
    median = statistics.median(times[first:])
    parameters = sum(parameter.numel() for parameter in network.parameters()) / 1e6
    warm_up = max(0, sum(times[:first]) - first * median)
    return Measurements(job.batch / median, memory, warm_up, parameters, gmacs)


def rows_to_time(jobs: list[Job], only: list[str]) -> dict[Job, list[str]]:
    """Return the jobs that have a row with any of `only` in its name, and those rows."""
    names = {job: list(contenders(job)) for job in jobs}
    chosen = {job: [n for n in names[job] if any(part in n for part in only)] for job in jobs}
    if jobs and not any(chosen.values()):
        known = "; ".join(dict.fromkeys(chain(*names.values())))
        raise AerodetError(f"No row has '{only[0]}' in its name. The rows here are: {known}.")
    return {job: rows for job, rows in chosen.items() if rows}


def table(job: Job, names: list[str], steps: int | None) -> str:
    rows: list[list[Any]] = []
    plain = None
    for name in names:
        with ProcessPoolExecutor(1, get_context("forkserver")) as process:
            try:
                throughput, *others = process.submit(measure, job, name, steps).result()
            except Exception as error:  # if one row fails, the others still run
                print(f"{name} failed: {error!r}", file=sys.stderr)
                rows.append([f"{name} {_FAILED}", *[None] * 6])
                continue
        plain = throughput if name == PLAIN else plain
        rows.append([name, throughput, plain and throughput / plain, *others])
    task = "training" if job.train else "inference"
    heading = f"## `{job.model}`, {task}, {job.size} px, batch {job.batch}"
    return f"{heading}\n\n{tabulate(rows, _TITLES, 'github', floatfmt=_FORMATS)}"


def count(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+", help="model names or config files")
    parser.add_argument("--size", type=count, help="the images' side  [default: the model's tile]")
    batches: dict[str, Any] = {"type": count, "nargs": "*", "default": [1, 8], "metavar": "BATCH"}
    parser.add_argument("--infer", help="the batches for inference  [default: 1 8]", **batches)
    parser.add_argument("--train", help="the batches for training  [default: 1 8]", **batches)
    parser.add_argument(
        "--only", default=[""], nargs="+", help="time only rows with these in the name"
    )
    parser.add_argument("--steps", type=count, help="timed steps  [default: 20; 3 on a CPU]")
    parser.add_argument("--out", type=Path, help="also write the tables to this Markdown file")
    args = parser.parse_args()
    if args.out and args.out.is_dir():
        parser.error(f"--out takes a file, and {args.out} is a folder")

    set_forkserver_preload(
        ["aerodet.training", "torch._dynamo"]
    )  # so that a row need not import them
    device = torch.device(api.default_config().MODEL.DEVICE)
    cpu = f"{torch.get_num_threads()} CPU threads ({torch.backends.cpu.get_cpu_capability()})"
    machine = torch.cuda.get_device_name() if device.type == "cuda" else cpu
    parts = [
        f"# Speed on {machine}\n\n"
        f"PyTorch {torch.__version__}. The fast path computes in {number_type(device)}."
        f"\n\n```\npython tools/benchmark.py {shlex.join(sys.argv[1:])}\n```"
    ]
    jobs = [
        Job(model, args.size or api.get_config(model).TILES.SIZE, batch, train, device)
        for model in args.models
        for train, sizes in ((False, args.infer), (True, args.train))
        for batch in sizes
    ]
    chosen = rows_to_time(jobs, args.only)
    print(parts[0], end="\n\n")
    for job, names in chosen.items():
        parts.append(table(job, names, args.steps))
        print(parts[-1], end="\n\n", flush=True)
        if args.out:
            write_text(args.out, "\n\n".join(parts) + "\n")
    if failed := sum(part.count(_FAILED) for part in parts):
        raise AerodetError(f"{failed} of the rows failed.")


if __name__ == "__main__":
    try:
        main()
    except (AerodetError, OSError) as error:
        sys.exit(f"Error: {error}")
