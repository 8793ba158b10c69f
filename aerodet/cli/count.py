"""`aerodet count`."""

from pathlib import Path

import click

from aerodet.cli import options


@click.command()
@click.argument("detections", type=options.PATH)
@click.option(
    "--zones", type=options.FILE, help="Polygons to count in: a .gpkg, .geojson or .shp file."
)
@click.option("--layer", metavar="NAME", help="The layer of --zones, if the file has several.")
@click.option(
    "--out", type=options.FILE, help="Also write a .csv table, or a .gpkg layer of the zones."
)
@click.option(
    "--min-score",
    type=click.FloatRange(0, 1),
    help="Minimum confidence.  [default: none for a map; else the model's thresholds, or 0.3]",
)
@options.overwrite
def count(
    detections: Path,
    zones: Path | None,
    layer: str | None,
    out: Path | None,
    min_score: float | None,
    overwrite: bool,
) -> None:
    """Count DETECTIONS per class, and with --zones per zone and hectare.

    DETECTIONS is what `aerodet predict` wrote, with or without your corrections. Zones need a
    map. An object belongs to the zone that holds its centre.

    \b
    aerodet count found.gpkg --zones fields.gpkg --out counts.csv
    """
    from aerodet import counting

    if out:
        counting.check_table(out, [detections, zones], overwrite=overwrite)
    counts = counting.count(detections, zones, layer=layer, min_score=min_score)
    if out:
        counts.save(out, overwrite=overwrite)
    click.echo(f"{counts}\nWrote {out}" if out else counts)
