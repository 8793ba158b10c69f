#!/usr/bin/env python
"""Train every row of a study, and print their scores as a Markdown table.

python tools/study.py tools/studies/ablations.yaml --data DATASETS --out runs/studies

Run it again to continue: finished rows are kept, and a stopped one resumes from its checkpoint.
Several copies may share one --out, and each takes the next row that is free.

A study is a YAML file. Each of its `rows` has a `name`, a `model`, a `data` folder under --data,
and optionally `seeds` and config keys to `set`. A row is what `aerodet train` would do with those.
"""

import argparse
import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any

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
        config, usual = map(
            stored_config, (api.get_config(self.model, self.overrides), default_config())
        )
        changed = {key: value for key, value in config.items() if value != usual.get(key)}
        asked = json.dumps([self.data, changed], sort_keys=True)
        label = re.sub(r"\W+", "-", f"{self.data} {Path(self.model).stem}")
        return out / f"{label}-{sha256(asked.encode()).hexdigest()[:10]}"

    def result(self, out: Path) -> dict[str, Any] | None:
        path = self.folder(out) / "result.json"
        return json.loads(read_text(path)) if path.exists() else None

    def complete(self, data: Path, out: Path) -> None:
        """Do what is left of training and scoring. Only an unbroken run gets its time recorded."""
        on_cpu = api.get_config(self.model, self.overrides).MODEL.DEVICE == "cpu"
        now = time.process_time if on_cpu else time.perf_counter  # other runs may share a CPU
        folder, began = RunFolder(self.folder(out)), now()
        unbroken = not (folder.checkpoint.exists() or folder.model.exists())
        seconds = [0.0]

        def clock(what: str, done: int, total: int) -> None:
            if what.startswith("Training"):
                seconds[0] = now() - began

        report: Report | None
        if folder.model.exists():
            report = api.evaluate(api.load(folder.model), data / self.data)
        else:
            options: dict[str, Any] = {
                "resume": True,
                "overrides": ["PLAN", False, *self.overrides],  # a row states all its settings
                "progress": clock,
            }
            report = api.train(data / self.data, folder.path, self.model, **options)
        if report is None:
            raise AerodetError(f"{data / self.data} has nothing to score on.")
        result = report.to_json() | {"minutes": seconds[0] / 60 if unbroken else None}
        write_text(folder.path / "result.json", json.dumps(result, indent=2))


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


def main() -> None:
    allocator.allow_tuning()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the data sets")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the runs")
    parser.add_argument(
        "--only", default="", help="train only the rows with this in 'NAME on DATA'"
    )
    parser.add_argument("--table", action="store_true", help="only print what is finished")
    args = parser.parse_args()

    runs = list(read_study(args.study))
    chosen = [run for run in runs if args.only in f"{run.name} on {run.data}"]
    for run in [] if args.table else chosen:
        with suppress(Timeout), FileLock(run.folder(args.out).with_suffix(".lock"), timeout=0):
            if run.result(args.out) is None:
                print(f"{run.name}: {run.folder(args.out)}", file=sys.stderr)
                run.complete(args.data, args.out)
                print(table([run], args.out).splitlines()[-1], file=sys.stderr)
    print(table(runs, args.out))


if __name__ == "__main__":
    try:
        main()
    except AerodetError as error:
        sys.exit(f"Error: {error}")
