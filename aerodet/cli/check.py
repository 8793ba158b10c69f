"""`aerodet check`."""

from dataclasses import replace
from pathlib import Path

import click

from aerodet.cli import options
from aerodet.cli.console import progress
from aerodet.cli.label_options import with_label_options
from aerodet.formats.choices import LabelOptions


@click.command()
@click.argument("data")
@options.labelled_area
@options.json_file
@options.overwrite
@options.model
@options.device
@options.bands
@with_label_options
def check(
    data: str,
    area: Path | None,
    json_file: Path | None,
    overwrite: bool,
    model: str | None,
    device: str | None,
    bands: tuple[int, ...],
    label_options: LabelOptions,
) -> None:
    """Count the objects in DATA, show the training plan, and list every problem by file and line.

    DATA is a path or a benchmark's name. The exit status is 1 if there is an error, which is a
    problem that training would stop at.

    \b
    aerodet check my_data --json check.json
    """
    from aerodet.data import checking
    from aerodet.data.check_report import Tiling
    from aerodet.outputs import check_output
    from aerodet.planning.plan import MODELS
    from aerodet.planning.preview import check_and_plan

    check_output(json_file, [data, model, area], overwrite=overwrite, kind="check")
    label_options = replace(label_options, area=area)
    with progress() as show:
        if model is None or model in MODELS:
            result = check_and_plan(data, model, device, label_options, show, bands)
        else:
            from aerodet import api

            cfg = api.get_config(model)
            tiling = Tiling(cfg.TILES.SIZE, cfg.TILES.OVERLAP, cfg.MODEL.NUM_QUERIES)
            kind = api.label_kind(cfg)
            result = checking.check(
                data,
                tiling,
                kind=kind,
                options=label_options,
                bands=bands or cfg.INPUT.BANDS,
                progress=show,
            )
    click.echo(result)
    if json_file:
        result.save(json_file, overwrite=overwrite)
    if result.messages("error"):
        raise click.exceptions.Exit(1)
