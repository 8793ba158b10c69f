"""`aerodet predict`."""

from itertools import chain
from pathlib import Path

import click

from aerodet.cli import options
from aerodet.cli.console import progress


@click.command()
@click.argument("model", type=options.PATH)
@click.argument("inputs", nargs=-1, required=True, type=options.PATH, metavar="INPUT...")
@click.option(
    "--out",
    type=options.PATH,
    required=True,
    help="A .gpkg or .geojson for a map, a folder for DOTA's Task files, a .zip for DOTA's "
    "server, or a .json for COCO results.",
)
@click.option(
    "--min-score",
    type=click.FloatRange(0, 1),
    help="Leave out fainter detections.  [default: 0.3 on a map; otherwise all that is scored]",
)
@click.option(
    "--tile", type=click.IntRange(32), help="Tile size in pixels.  [default: the model's]"
)
@click.option("--overlap", type=click.IntRange(0), help="Of two tiles.  [default: the model's]")
@options.scales(
    "Look at each scene at these scales, and merge the results.  [default: the model's]"
)
@click.option(
    "--set", "overrides", nargs=2, multiple=True, metavar="KEY VALUE", help="Change a config key."
)
@options.device
@options.batch
@options.bands
def predict(
    model: Path,
    inputs: tuple[Path, ...],
    out: Path,
    min_score: float | None,
    tile: int | None,
    overlap: int | None,
    scales: tuple[float, ...],
    overrides: tuple[tuple[str, str], ...],
    device: str | None,
    batch: int | None,
    bands: tuple[int, ...],
) -> None:
    """Find objects in images, or folders of images, of any size.

    A stopped job continues when the same command is run again. Images that cannot be used are left
    out, and the exit status is then 1.

    \b
    aerodet predict runs/first/model.safetensors scene.tif --out found.gpkg
    """
    from aerodet import api
    from aerodet.engine.processes import torchrun_group

    given = options.settings(
        TILES__SIZE=tile,
        TILES__OVERLAP=overlap,
        TEST__SCALES=scales,
        TEST__BATCH=batch,
        INPUT__BANDS=bands,
    )
    with torchrun_group(device), progress() as show:
        predictor = api.load(model, device, [*given, *chain(*overrides)])
        outcome = api.predict(predictor, inputs, out, min_score=min_score, progress=show)
    if outcome is None:  # another process has written the output
        return
    click.echo(f"Wrote {outcome.detections} detections to {outcome.path}")
    if outcome.failures:
        raise click.ClickException(
            f"Images left out: {len(outcome.failures)}. After mending them, run the command again; "
            "the others will not be predicted twice."
        )
