#!/usr/bin/env python
"""Time whole commands from a large GeoTIFF to a GeoPackage: `aerodet predict`, and YOLO with SAHI.

python tools/scene_benchmark.py hit_uav --aerodet nano.onnx --sahi yolo26n-obb.pt yolo26n-obb.onnx

The scene is a mosaic of the images that `aerodet evaluate DATA` scores, so each map is scored too.
Every command runs in a process of its own on one core, and is charged its CPU time from start to
exit. Options of `predict` go in quotes with the model: --aerodet "nano.onnx --tile 640".
`--sahi` needs the packages ultralytics and sahi. The script runs on Linux.
"""

import argparse
import os
import resource
import shlex
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import rasterio
from tabulate import tabulate

from aerodet.data.layouts import scoring_split
from aerodet.errors import AerodetError
from aerodet.evaluation.file_scoring import score_files
from aerodet.scenes.raster import Raster

_COMMANDS = Path(__file__).with_name("scene_commands.py")
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "ORT_DISABLE_TELEMETRY": "1",
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "0",
}
_GEOTIFF = {
    "count": 3,
    "dtype": "uint8",
    "crs": "EPSG:32633",
    "transform": rasterio.Affine(0.1, 0, 500_000, 0, -0.1, 5_000_000),
    "tiled": True,
    "compress": "deflate",
    "zlevel": 1,
}
_TITLES = "", "CPU s", "Wall s", "Speed", "In the network", "AP50"
_FORMATS = "", ".1f", ".1f", ".2f", ".0%", ".1f"


class Timing(NamedTuple):
    cpu: float
    wall: float
    network_share: float


def write_scene(data: Path, folder: Path, side: int) -> tuple[Path, int]:
    """Fill a scene with rows of images, in DOTA's layout. Return it and its number of labels."""
    pixels, lines = np.zeros((side, side, 3), np.uint8), []
    x = y = bottom = 0
    for image in cycle(scoring_split(data).images):
        with Raster(image.path) as raster:
            part = raster.read()[: side - y, : side - x]
        height, width = part.shape[:2]
        pixels[y : y + height, x : x + width] = part
        labels = image.objects[(image.objects.corners.mean(1) < (width, height)).all(1)]
        for corners, name in zip(labels.corners + np.array([x, y]), labels.classes, strict=True):
            lines.append(" ".join([*map(str, corners.ravel()), name, "0\n"]))
        x, bottom = x + width, max(bottom, y + height)
        if x == side:
            x, y = 0, bottom
        if y == side:
            break
    for name in "images", "labelTxt":
        (folder / name).mkdir(parents=True)
    (folder / "labelTxt/scene.txt").write_text("".join(lines))
    scene = folder / "images/scene.tif"
    with rasterio.open(scene, "w", width=side, height=side, **_GEOTIFF) as file:
        file.write(pixels.transpose(2, 0, 1))
    return scene, len(lines)


def run(program: str, scene: Path, out: Path, model: str) -> Timing:
    def children() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    out.unlink(missing_ok=True)
    command: list[Any] = [sys.executable, _COMMANDS, program, scene, out, *shlex.split(model)]
    before, began = children(), time.perf_counter()
    done = subprocess.run(command, env=os.environ | _ENVIRONMENT, capture_output=True, text=True)
    cpu, wall = children() - before, time.perf_counter() - began
    if done.returncode:
        raise AerodetError(f"{program} {model} failed:\n{done.stderr[-2000:]}")
    return Timing(cpu, wall, float(done.stdout.split()[-1]) / cpu)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path, help="labelled images")
    models: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "MODEL"}
    parser.add_argument("--aerodet", help="models for `aerodet predict`", **models)
    parser.add_argument("--sahi", help="YOLO OBB models, as .pt or .onnx", **models)
    parser.add_argument("--side", type=int, default=10_000, help="in pixels  [default: 10000]")
    parser.add_argument("--rounds", type=int, default=3, help="for the medians  [default: 3]")
    args = parser.parse_args()
    rows = [(program, model) for program in ("sahi", "aerodet") for model in vars(args)[program]]
    if not rows or min(args.side, args.rounds) < 1:
        parser.error("give at least one model, and a positive --side and --rounds")

    # The commands inherit this. With more cores, Ultralytics' idle threads would spin at its cost.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    with TemporaryDirectory() as folder:
        scene, labels = write_scene(args.data, truth := Path(folder, "scene"), args.side)
        print(f"A scene of {args.side} x {args.side} pixels with {labels} labels", flush=True)
        maps = {row: Path(folder, f"{number}.gpkg") for number, row in enumerate(rows)}
        rounds = [[run(p, scene, maps[p, m], m) for p, m in rows] for _ in range(args.rounds)]
        scores = [100 * (score_files(truth, maps[row]).mean("ap50") or 0) for row in rows]
    timings = [Timing(*map(median, zip(*own, strict=True))) for own in zip(*rounds, strict=True)]
    table = [
        [" ".join(row), t.cpu, t.wall, timings[0].cpu / t.cpu, t.network_share or None, ap50]
        for row, t, ap50 in zip(rows, timings, scores, strict=True)
    ]
    print(tabulate(table, _TITLES, "github", floatfmt=_FORMATS))


if __name__ == "__main__":
    try:
        main()
    except (AerodetError, OSError) as error:
        sys.exit(f"Error: {error}")
