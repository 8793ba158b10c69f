import time

from aerodet.cli.console import progress


def test_a_log_file_gets_each_jobs_own_time_remaining(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr("rich.console.monotonic", time.monotonic)
    with progress() as show:
        for done in 51, 52, 53:  # a resumed run, at 20 s a step
            show(f"Training, loss {60 - done}", done, 62)
            now += 20
        for seconds in 40, 80:  # two jobs of one size
            for done in 1, 2, 3:
                show("Reading, again", done, 3)
                now += seconds
    assert capsys.readouterr().err.splitlines() == [
        "Training, loss 7: 53/62, 0:03:00 left",
        "Reading, again: 2/3, 0:00:40 left",
        "Reading, again: 2/3, 0:01:20 left",
    ]
