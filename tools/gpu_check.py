#!/usr/bin/env python
"""Check that training and inference work on this machine's GPU: `make gpu-check`.

It runs the GPU tests. Then each detector, in each mode that the card has, trains on generated
scenes, is stopped, resumes, predicts and is scored. Each verdict is printed as soon as it is known,
and the exit status is 1 if any check fails. The pretrained backbone is downloaded on first use.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from aerodet.data.generated import write_scenes
from aerodet.engine.run_folder import RunFolder
from aerodet.files import read_text
from aerodet.modeling.precision import number_type

_AERODET = sys.executable, "-m", "aerodet"
_TRAIN_SCENES, _VAL_SCENES, _GIB_PER_CHECK = 40, 4, 8
# A run goes on after these messages, but slower or less exactly than it should.
_FALLBACKS = "No CUDA graph", "runs uncompiled", "Triton does not work", "overflow fp16"


class Mode(NamedTuple):
    name: str
    settings: dict[str, str]
    triton: bool = True


class CheckError(Exception):
    """What went wrong, in one line."""


def modes(device: torch.device) -> list[Mode]:
    """Return the card's default first, and then what older cards get."""
    kind = number_type(device)
    if kind != torch.bfloat16:
        return [Mode("fp16" if kind == torch.float16 else "fp32", {})]
    return [
        Mode("bf16, compiled", {"MODEL.COMPILE": "always"}),
        Mode("bf16", {}),
        Mode("fp16", {"MODEL.PRECISION": "fp16"}),
        Mode("fp16, without Triton", {"MODEL.PRECISION": "fp16"}, triton=False),
    ]


def start(command: Sequence[Any], log: Path, env: dict[str, str]) -> subprocess.Popen[bytes]:
    with log.open("ab") as out:
        return subprocess.Popen(
            list(map(str, command)), stdout=out, stderr=out, env=os.environ | env
        )


def run(command: Sequence[Any], log: Path, env: dict[str, str]) -> None:
    if start(command, log, env).wait():
        raise CheckError(read_text(log).strip().rpartition("\n")[2])


def gpu_tests(log: Path) -> str:
    tests = Path(__file__).parents[1] / "tests"
    run([sys.executable, "-m", "pytest", "-q", "-k", "gpu and not without_a_gpu", tests], log, {})
    return read_text(log).strip().rpartition("\n")[2]


def whole_job(model: str, mode: Mode, args: argparse.Namespace, log: Path) -> str:
    """Train, stop, resume, predict and score with the commands that users type."""
    folder, scenes = RunFolder(log.with_suffix("")), log.parent / "scenes"
    env = {} if mode.triton else {"AERODET_TRITON": "0"}
    train = [*_AERODET, "train", scenes, "--out", folder.path, "--model", model]
    train += ["--device", args.device, "SOLVER.MAX_ITER", args.steps, "SEED", 0]
    train += [part for pair in mode.settings.items() for part in pair]

    process = start(train, log, env)
    while process.poll() is None and not (folder.metrics.exists() and read_text(folder.metrics)):
        time.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    process.wait()
    if not folder.checkpoint.exists():
        raise CheckError("no checkpoint: " + read_text(log).strip().rpartition("\n")[2])
    run([*train, "--resume"], log, env)

    detections, scores = folder.path / "detections", folder.path / "scores.json"
    predict = [*_AERODET, "predict", folder.path, scenes / "val/images", "--out", detections]
    predict += [part for pair in mode.settings.items() for part in ("--set", *pair)]
    run([*predict, "--device", args.device, "--batch", 1], log, env)
    run([*_AERODET, "score", scenes / "val", detections, "--json", scores], log, env)

    for line in read_text(log).splitlines():
        if any(text in line for text in _FALLBACKS):
            raise CheckError(line.strip())
    if (ap50 := json.loads(read_text(scores))["AP50"]) < args.min_ap50:
        raise CheckError(f"AP50 is {ap50:.1f}, under {args.min_ap50:g}")
    return f"AP50 {ap50:.1f}"


def verdict(name: str, check: Callable[[Path], str], log: Path) -> bool:
    began = time.monotonic()
    try:
        passed, remark = True, check(log)
    except CheckError as error:
        passed, remark = False, f"{error} (see {log})"
    seconds = time.monotonic() - began
    print(f"{'pass' if passed else 'FAIL'}  {name:<38} {seconds:4.0f} s  {remark}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", default="cuda", help="use cpu for a dry run")
    parser.add_argument("--models", nargs="+", default=["qodetr-plus", "igoformer-plus"])
    parser.add_argument("--steps", type=int, default=200, help="steps of each training run")
    parser.add_argument("--min-ap50", type=float, default=30, help="the AP50 that a run must reach")
    args = parser.parse_args()
    device, at_once = torch.device(args.device), 1
    if device.type == "cuda":
        if not torch.cuda.is_available():
            sys.exit(f"FAIL  PyTorch {torch.__version__} finds no GPU. See docs/gpus.md.")
        print(f"{torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}", flush=True)
        free = torch.cuda.mem_get_info(device)[0] >> 30
        at_once = max(1, min(len(os.sched_getaffinity(0)) // 2, free // _GIB_PER_CHECK))

    folder = Path(tempfile.mkdtemp(prefix="aerodet-gpu-check-"))
    write_scenes(folder / "scenes/train", _TRAIN_SCENES, seed=1)
    write_scenes(folder / "scenes/val", _VAL_SCENES, seed=3)
    checks: dict[str, Callable[[Path], str]] = (
        {"GPU tests": gpu_tests} if device.type == "cuda" else {}
    )
    for mode in modes(device):
        for model in args.models:
            checks[f"{model}, {mode.name}"] = partial(whole_job, model, mode, args)
    logs = [folder / f"{number}.log" for number in range(len(checks))]
    with ThreadPoolExecutor(at_once) as pool:
        passed = list(pool.map(verdict, checks, checks.values(), logs))
    if not all(passed):
        sys.exit(f"{passed.count(False)} of {len(passed)} checks failed.")
    shutil.rmtree(folder)
    print(f"All {len(passed)} checks passed.")


if __name__ == "__main__":
    main()
