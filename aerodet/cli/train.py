"""`aerodet train`."""

from pathlib import Path

import click

from aerodet.cli import options
from aerodet.cli.console import progress


# A value such as the -1 of `SEED -1` is no option.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("data")
@click.argument("overrides", nargs=-1, metavar="[KEY VALUE ...]")
@click.option("--out", type=options.FOLDER, required=True, help="The folder for the run.")
@options.model
@click.option("--epochs", type=click.FloatRange(0, min_open=True), help="[default: the model's]")
@click.option("--weights", type=options.PATH, help="A model file to fine-tune.")
@click.option("--resume", is_flag=True, help="Continue from the folder's checkpoint.")
@options.overwrite
@options.device
@options.batch
@options.bands
@options.label_format
def train(
    data: str,
    overrides: tuple[str, ...],
    out: Path,
    model: str | None,
    epochs: float | None,
    weights: Path | None,
    resume: bool,
    overwrite: bool,
    device: str | None,
    batch: int | None,
    bands: tuple[int, ...],
    label_format: str | None,
) -> None:
    """Train a model on DATA and score it.

    DATA is a folder of labelled images, with or without train/ and val/, or a registered name.

    \b
    aerodet train my_data --out runs/first --epochs 4 SOLVER.BASE_LR 1e-4
    """
    from aerodet import api

    given = options.settings(MODEL__DEVICE=device, SOLVER__IMS_PER_BATCH=batch, INPUT__BANDS=bands)
    with progress() as show:
        report = api.train(
            data,
            out,
            model,
            epochs=epochs,
            weights=weights,
            resume=resume,
            overwrite=overwrite,
            overrides=[*given, *overrides],
            format=label_format,
            progress=show,
        )
    if report:
        click.echo(report)
    click.echo(f"Saved {out / 'model.safetensors'}")
