"""`aerodet train`."""

from dataclasses import asdict
from pathlib import Path

import click

from aerodet.cli import options
from aerodet.cli.label_options import with_label_options
from aerodet.cli.torchrun import is_main_process, one_job
from aerodet.formats.choices import LabelOptions


# A value such as the -1 of `SEED -1` is not an option.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("data")
@click.argument("overrides", nargs=-1, metavar="[KEY VALUE ...]")
@click.option("--out", type=options.FOLDER, required=True, help="The folder for the run.")
@options.labelled_area
@options.model
@click.option(
    "--minutes", type=click.FloatRange(0, min_open=True), help="Train for about this long."
)
@click.option(
    "--epochs",
    type=click.FloatRange(0, min_open=True),
    help="Passes over the data.  [default: planned]",
)
@click.option("--weights", type=options.PATH, help="A model file to fine-tune.")
@click.option("--resume", is_flag=True, help="Continue from the folder's checkpoint.")
@click.option("--overwrite", is_flag=True, help="Replace a run that is already in the folder.")
@options.device
@options.batch
@options.bands
@with_label_options
def train(
    data: str,
    overrides: tuple[str, ...],
    out: Path,
    model: str | None,
    area: Path | None,
    minutes: float | None,
    epochs: float | None,
    weights: Path | None,
    resume: bool,
    overwrite: bool,
    device: str | None,
    batch: int | None,
    bands: tuple[int, ...],
    label_options: LabelOptions,
) -> None:
    """Train a model on DATA and score it.

    DATA is a folder of labelled images, with or without train/ and val/, or a registered name.
    The scale, tiles, augmentation and number of steps are planned from the labels. KEY VALUE pairs
    set config keys, and override the plan.

    \b
    aerodet train my_data --out runs/first
    aerodet train my_data --out runs/second --area labelled.gpkg --minutes 30
    """
    from aerodet import api

    given = options.settings(MODEL__DEVICE=device, SOLVER__IMS_PER_BATCH=batch, INPUT__BANDS=bands)
    with one_job(device, overrides) as show:
        report = api.train(
            data,
            out,
            model,
            epochs=epochs,
            minutes=minutes,
            weights=weights,
            resume=resume,
            overwrite=overwrite,
            overrides=[*given, *overrides],
            progress=show,
            **asdict(label_options) | {"area": area},
        )
    if report:
        click.echo(report)
    if is_main_process():
        click.echo(f"Saved {out / 'model.safetensors'}")
