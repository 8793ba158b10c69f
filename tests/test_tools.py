"""The scripts in `tools/`."""

import importlib
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from aerodet import api
from aerodet.engine.trainer import Trainer
from aerodet.errors import AerodetError
from tests.models import TINY, tiny_config
from tests.onnx_models import write_first_export

TOOLS = Path(__file__).parents[1] / "tools"


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    return importlib.import_module


@pytest.mark.parametrize("path", sorted(TOOLS.glob("studies/*.yaml")), ids=lambda path: path.stem)
def test_a_studys_rows_are_valid_and_all_differ(tool, path):
    folders = [run.folder(Path()) for run in tool("study").read_study(path)]
    assert len(set(folders)) == len(folders) > 1


def test_a_stopped_study_goes_on_where_it_was(tool, scenes, tmp_path, monkeypatch, capsys):
    settings = TINY | {"SOLVER.MAX_ITER": 2, "SOLVER.CHECKPOINT_PERIOD": 1}
    row = {"name": "a", "model": "qodetr-small", "data": scenes.name, "seeds": [0, 1]}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump({"rows": [row | {"set": settings}]}))
    arguments = "-", tmp_path / "a.yaml", "--data", scenes.parent, "--out", tmp_path
    monkeypatch.setattr("sys.argv", list(map(str, arguments)))
    steps, run_step = [], Trainer.run_step

    def counted(trainer):
        steps.append((trainer.cfg.SEED, trainer.iter))
        if len(steps) == 4:
            raise KeyboardInterrupt
        run_step(trainer)

    monkeypatch.setattr(Trainer, "run_step", counted)
    with pytest.raises(KeyboardInterrupt):
        tool("study").main()
    tool("study").main()
    assert steps == [(0, 0), (0, 1), (1, 0), (1, 1), (1, 1)]
    # A run that was stopped has a score but no time.
    assert [line.count(" - ") for line in capsys.readouterr().out.splitlines()[-2:]] == [0, 1]


def test_a_studys_table_gives_percent_and_minutes(tool, tmp_path):
    run = tool("study").Run("a", "qodetr-small", "b", {"SEED": 3})
    run.folder(tmp_path).mkdir()
    (run.folder(tmp_path) / "result.json").write_text('{"AP50": 0.5, "minutes": 6.84}')
    row = tool("study").table([run], tmp_path).splitlines()[-1]
    assert row.replace("|", " ").split() == ["a", "b", "3", "50.0", "-", "-", "6.8"]


def test_a_studys_chart_has_the_rows_that_are_finished_and_timed(tool, tmp_path, monkeypatch):
    study, drawn = tool("study"), []
    models = {"done": "yolo26n-obb", "unfinished": "yolo26s-obb", "untimed": "yolo26m-obb"}
    runs = [study.Run(name, model, "b", {"SEED": 0}) for name, model in models.items()]
    with pytest.raises(AerodetError, match="--time networks"):
        study.chart(runs, tmp_path, tmp_path / "chart.svg")
    (tmp_path / "times.json").write_text('{"yolo26n-obb": [80, 200], "yolo26s-obb": [270, 700]}')
    for run in runs[::2]:
        run.folder(tmp_path).mkdir()
        (run.folder(tmp_path) / "result.json").write_text('{"AP50": 0.5}')
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda self, *_, **__: drawn.append(self)
    )
    study.chart(runs, tmp_path, tmp_path / "chart.svg")
    assert [line.get_xydata().tolist() for line in drawn[0].axes[0].lines] == [[[80, 50]]]


def test_yolo_is_scored_on_the_same_labels_at_its_own_size(tool, scenes, tmp_path):
    converted = api.convert(scenes, tmp_path / "yolo", "yolo").path
    resized = tool("study_yolo").resized_val(converted, tmp_path / "resized")
    api.convert(resized, tmp_path / "dota", "dota")
    before, after = (
        np.loadtxt(next(folder.glob(pattern)), usecols=range(8))
        for folder, pattern in [(scenes, "val/*/scene000.txt"), (tmp_path, "dota/**/scene000.txt")]
    )
    np.testing.assert_allclose(after, before * 640 / 128, atol=0.1)


@pytest.mark.parametrize(("name", "train"), [("igoformer", True), ("qodetr", False)])
def test_the_benchmark_counts_the_same_model_on_both_paths(tool, tmp_path, name, train):
    (tmp_path / "tiny.yaml").write_text(tiny_config(name).dump())
    benchmark = tool("benchmark")
    job = benchmark.Job(str(tmp_path / "tiny.yaml"), 256, 1, train, torch.device("cpu"))
    plain, fast = (benchmark.measure(job, path, 1) for path in (benchmark.PLAIN, "fast"))
    assert plain.parameters == fast.parameters > 0
    assert bool(plain.gmacs) != train


def test_a_benchmark_of_no_rows_names_the_rows_and_keeps_the_last_table(
    tool, tmp_path, monkeypatch
):
    (out := tmp_path / "speed.md").write_text("measured")
    monkeypatch.setattr("sys.argv", ["-", "qodetr-small", "--only", "yolo", "--out", str(out)])
    with pytest.raises(AerodetError, match="The rows here are: plain, fp32; fast"):
        tool("benchmark").main()
    assert out.read_text() == "measured"


def test_a_row_that_fails_fails_the_benchmark_and_keeps_the_table(tool, tmp_path, monkeypatch):
    benchmark, out = tool("benchmark"), tmp_path / "speed.md"
    monkeypatch.setattr(benchmark, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor())
    monkeypatch.setattr(benchmark, "measure", lambda *_: 1 / 0)
    arguments = "qodetr-small", "--infer", "1", "--train", "--only", "plain", "--out", str(out)
    monkeypatch.setattr("sys.argv", ["-", *arguments])
    with pytest.raises(AerodetError, match="1 of the rows failed"):
        benchmark.main()
    assert "plain, fp32 (failed)" in out.read_text()


def test_the_check_of_a_card_reports_a_commands_last_words(tool, tmp_path, capsys):
    check = tool("gpu_check")
    failing = partial(check.run, [sys.executable, "-c", "exit('no luck')"], env={})
    assert not check.verdict("a job", failing, tmp_path / "log")
    assert re.match(r"FAIL  a job .* no luck \(see ", capsys.readouterr().out)


def test_the_scene_benchmark_scores_a_map_against_the_labels_of_its_mosaic(
    tool, tmp_path, monkeypatch, capsys
):
    """The model always gives the box that is labelled, so only a wrong mosaic loses accuracy."""
    for kind in "images", "labelTxt":
        (tmp_path / "data" / kind).mkdir(parents=True)
    Image.new("RGB", (64, 64), "red").save(tmp_path / "data/images/a.png")
    (tmp_path / "data/labelTxt/a.txt").write_text("10 20 30 20 30 30 10 30 b 0\n")
    scores = [[0, 0.8], *[[0, 0]] * 7]
    model = write_first_export(tmp_path / "m.onnx", [[20, 25, 20, 10, 0]] * 8, scores)
    arguments = "-", tmp_path / "data", "--side", 128, "--rounds", 1
    monkeypatch.setattr("sys.argv", [*map(str, arguments), "--aerodet", f"{model} --overlap 0"])
    monkeypatch.setattr("os.sched_setaffinity", lambda *_: None)
    tool("scene_benchmark").main()
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first.endswith("with 4 labels")
    assert float(last.split("|")[-2]) == 100
