"""`aerodet predict`."""

from pathlib import Path

import click

from aerodet.cli import options
from aerodet.cli.console import progress


@click.command()
@click.argument("model", type=options.PATH)
@click.argument("inputs", nargs=-1, required=True, type=options.PATH, metavar="INPUT...")
@options.detections_out
@click.option(
    "--min-score",
    type=click.FloatRange(0, 1),
    default=0.0,
    show_default="all that `evaluate` scores",
    help="Leave out fainter detections.",
)
@click.option(
    "--tile", type=click.IntRange(32), help="Tile size in pixels.  [default: the model's]"
)
@click.option("--overlap", type=click.IntRange(0), help="Of two tiles.  [default: the model's]")
@options.device
@options.batch
@options.bands
def predict(
    model: Path,
    inputs: tuple[Path, ...],
    out: Path,
    min_score: float,
    tile: int | None,
    overlap: int | None,
    device: str | None,
    batch: int | None,
    bands: tuple[int, ...],
) -> None:
    """Find objects in images, or folders of images, of any size.

    \b
    aerodet predict runs/first/model.safetensors my_data/val/images --out found
    """
    from aerodet.formats.detections import check_destination, write_detections
    from aerodet.formats.records import collect_images

    images = collect_images(inputs)
    check_destination(out, images)

    from aerodet import api

    given = options.settings(
        TILES__SIZE=tile, TILES__OVERLAP=overlap, TEST__BATCH=batch, INPUT__BANDS=bands
    )
    predictor = api.load(model, device, given)
    with progress() as show:
        found = predictor.predict_many(list(images.values()), min_score, show)
        count = write_detections(out, zip(images, found, strict=True), predictor.classes)
    click.echo(f"Wrote {count} detections in {len(images)} images to {out}")
