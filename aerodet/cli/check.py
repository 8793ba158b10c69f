"""`aerodet check`."""

from pathlib import Path

import click

from aerodet.cli import options
from aerodet.cli.console import progress


@click.command()
@click.argument("data")
@options.json_file
@options.model
@options.label_format
def check(data: str, json_file: Path | None, model: str | None, label_format: str | None) -> None:
    """Count the objects in DATA, and list every problem by file and line.

    DATA is a path or a benchmark's name. Tiles are judged for --model, by default igoformer. The
    exit status is 1 if there is an error, which is a problem that training would stop at.

    \b
    aerodet check my_data --json found.json
    """
    from aerodet.data import checking
    from aerodet.data.check_report import Tiling
    from aerodet.formats.sources import ORIENTED

    tiling, kind = Tiling(), ORIENTED
    if model:
        from aerodet import api

        cfg = api.get_config(model)
        tiling = Tiling(cfg.TILES.SIZE, cfg.TILES.OVERLAP, cfg.MODEL.NUM_QUERIES)
        kind = api.label_kind(cfg)
    with progress() as show:
        findings = checking.check(data, tiling, kind=kind, format=label_format, progress=show)
    click.echo(findings)
    if json_file:
        findings.save(json_file)
    if findings.messages("error"):
        raise click.exceptions.Exit(1)
