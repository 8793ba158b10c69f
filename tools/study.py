#!/usr/bin/env python
"""Train every row of a study, and print their scores as a Markdown table.

python tools/study.py tools/studies/ablations.yaml --data DATASETS --out runs/studies

Run it again to continue: finished rows are kept, and a stopped one resumes from its checkpoint.
Several copies may share one --out, and each takes the next row that is free.

A study is a YAML file. Each of its `rows` has a `name`, a `model`, a `data` folder under --data,
and optionally `seeds` and config keys to `set`. A row is what `aerodet train` would do with those.
A model such as yolo26n-obb goes to Ultralytics' trainer instead, with `set` as its arguments.
"""

import argparse
import json
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any

import study_times
import study_yolo
import yaml
from filelock import FileLock, Timeout
from tabulate import tabulate

from aerodet import allocator, api
from aerodet.engine.model_file import stored_config
from aerodet.engine.run_folder import RunFolder
from aerodet.errors import AerodetError
from aerodet.evaluation.report import Report, cell
from aerodet.files import read_text, write_text
from aerodet.model_zoo import default_config

_FIGURES = "AP50", "AP75", "AP50:95"
_TIMES = "times.json"


@dataclass(frozen=True)
class Run:
    """One row with one seed."""

    name: str
    model: str
    data: str
    settings: dict[str, Any]

    @property
    def overrides(self) -> list[Any]:
        return list(chain(*self.settings.items()))

    def folder(self, out: Path) -> Path:
        """Rows with the same config share a folder, and an edited config gets a new one."""
        changed = self.settings
        if not study_yolo.is_yolo(self.model):
            own = stored_config(api.get_config(self.model, self.overrides))
            usual = stored_config(default_config())
            changed = {key: value for key, value in own.items() if value != usual.get(key)}
        asked = json.dumps([self.data, changed], sort_keys=True)
        label = re.sub(r"\W+", "-", f"{self.data} {Path(self.model).stem}")
        return out / f"{label}-{sha256(asked.encode()).hexdigest()[:10]}"

    def result(self, out: Path) -> dict[str, Any] | None:
        path = self.folder(out) / "result.json"
        return json.loads(read_text(path)) if path.exists() else None

    def complete(self, data: Path, out: Path, workers: int | None) -> None:
        """Do what is left of training and scoring. Only an unbroken run gets its time recorded."""
        yolo = partial(study_yolo.train_and_score, self.model, self.settings)
        train: Any = yolo if study_yolo.is_yolo(self.model) else self._train_and_score
        report, seconds = train(data / self.data, self.folder(out), workers)
        result = report.to_json() | {"minutes": seconds and seconds / 60}
        write_text(self.folder(out) / "result.json", json.dumps(result, indent=2))

    def _train_and_score(
        self, data: Path, path: Path, workers: int | None
    ) -> tuple[Report, float | None]:
        on_cpu = api.get_config(self.model, self.overrides).MODEL.DEVICE == "cpu"
        now = time.process_time if on_cpu else time.perf_counter  # other runs may share a CPU
        folder, began = RunFolder(path), now()
        unbroken = not (folder.checkpoint.exists() or folder.model.exists())
        seconds = [0.0]

        def clock(what: str, done: int, total: int) -> None:
            if what.startswith("Training"):
                seconds[0] = now() - began

        report: Report | None
        if folder.model.exists():
            report = api.evaluate(api.load(folder.model), data)
        else:
            loading = [] if workers is None else ["DATALOADER.NUM_WORKERS", workers]
            options: dict[str, Any] = {
                "resume": True,
                "overrides": ["PLAN", False, *loading, *self.overrides],  # a row states it all
                "progress": clock,
            }
            report = api.train(data, folder.path, self.model, **options)
        if report is None:
            raise AerodetError(f"{data} has nothing to score on.")
        return report, seconds[0] if unbroken else None


def read_study(path: Path) -> Iterator[Run]:
    for row in yaml.safe_load(read_text(path))["rows"]:
        for seed in row.get("seeds", [0]):
            yield Run(row["name"], row["model"], row["data"], row.get("set", {}) | {"SEED": seed})


def table(runs: list[Run], out: Path) -> str:
    rows = []
    for run in runs:
        result = run.result(out) or {}
        figures = [*(cell(result.get(f)) for f in _FIGURES), cell(result.get("minutes"), 1)]
        rows.append([run.name, run.data, run.settings["SEED"], *figures])
    titles = ["", "Data", "Seed", *_FIGURES, "Minutes"]
    return tabulate(rows, titles, "github", disable_numparse=True)


def time_steps(runs: list[Run], data: Path, out: Path) -> str:
    steps, batches = {}, {}
    for run in runs:
        key, arguments = (run.name, run.data), (run.overrides, data / run.data, out / "timing")
        steps[key], batches[key] = study_times.training_step(run.model, *arguments)
    rows = [
        [*key, batches[key], seconds, round(3600 / seconds * batches[key])]
        for key, seconds in study_times.in_turns(steps, 3).items()
    ]
    titles = ["", "Data", "Batch", "Seconds per step", "Samples per core-hour"]
    return tabulate(rows, titles, "github", floatfmt=".2f")


def time_networks(runs: list[Run], out: Path) -> str:
    times = study_times.network_times(dict.fromkeys(run.model for run in runs), out / "timing")
    write_text(out / _TIMES, json.dumps(times, indent=2))
    titles = ["", *(f"ms at {size} px" for size in study_times.SIZES)]
    return tabulate([[name, *row] for name, row in times.items()], titles, "github", ".1f")


def chart(runs: list[Run], out: Path, path: Path) -> None:
    times = json.loads(read_text(out / _TIMES)) if (out / _TIMES).exists() else {}
    points = defaultdict[str, dict](dict)
    for run in runs:
        if run.model in times and (result := run.result(out)):
            points[run.data].setdefault(run.name, (times[run.model][0], result["AP50"]))
    if not points:
        raise AerodetError(f"No row in {out} is both finished and timed by --time networks.")
    study_times.draw(points, path)


def main() -> None:
    allocator.allow_tuning()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the data sets")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the runs")
    parser.add_argument(
        "--only", action="append", help="take only the rows with this in 'NAME on DATA'; repeatable"
    )
    parser.add_argument("--workers", type=int, help="the loader's processes")
    parser.add_argument(
        "--time",
        choices=["steps", "networks"],
        help="time training or inference, and train nothing",
    )
    parser.add_argument("--chart", type=Path, help="draw AP50 against the times of --time networks")
    parser.add_argument("--table", action="store_true", help="only print what is finished")
    args = parser.parse_args()

    runs, wanted = list(read_study(args.study)), args.only or [""]
    chosen = [run for run in runs if any(x in f"{run.name} on {run.data}" for x in wanted)]
    if args.time and not args.table:
        steps = args.time == "steps"
        print(time_steps(chosen, args.data, args.out) if steps else time_networks(chosen, args.out))
        return
    for run in [] if args.table else chosen:
        with suppress(Timeout), FileLock(run.folder(args.out).with_suffix(".lock"), timeout=0):
            if run.result(args.out) is None:
                print(f"{run.name}: {run.folder(args.out)}", file=sys.stderr)
                run.complete(args.data, args.out, args.workers)
                print(table([run], args.out).splitlines()[-1], file=sys.stderr)
    print(table(runs, args.out))
    if args.chart and not args.table:
        chart(runs, args.out, args.chart)


if __name__ == "__main__":
    try:
        main()
    except AerodetError as error:
        sys.exit(f"Error: {error}")
