"""`aerodet predict`."""

import math
from itertools import chain
from pathlib import Path

import click

from aerodet.cli import options
from aerodet.cli.torchrun import one_job
from aerodet.formats.registry import WRITTEN_FORMATS


@click.command()
@click.argument("model")
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@click.option(
    "--out",
    type=options.PATH,
    required=True,
    help="A .gpkg, .geojson, .shp or .csv for a map, a folder for DOTA's Task files, a .zip "
    "for DOTA's server, or a .json for COCO results. With --to, a folder.",
)
@click.option(
    "--to",
    type=click.Choice(WRITTEN_FORMATS, case_sensitive=False),
    help="Write pre-labels in this format, to correct in a labelling tool and train on.",
)
@click.option(
    "--min-score",
    type=click.FloatRange(0, 1),
    help="Minimum confidence.  [default: for a map and with --to, the model's thresholds, or 0.3; "
    "otherwise every detection that `evaluate` scores]",
)
@click.option("--area", type=options.FILE, help="A GIS file of polygons: predict only inside them.")
@click.option(
    "--mosaic",
    type=click.Choice(["auto", "folder", "all", "none"]),
    help="Which touching rasters are joined into one scene, with one box per object. `auto` "
    "separates those that seem to be of different dates.  [default: auto for a map, else none]",
)
@click.option(
    "--tile", type=click.IntRange(32), help="Tile size in pixels.  [default: the model's]"
)
@click.option(
    "--overlap", type=click.IntRange(0), help="Overlap of tiles in pixels.  [default: the model's]"
)
@options.scales(
    "Predict each scene at these scales, and merge the results.  [default: the model's]"
)
@click.option(
    "--set", "overrides", nargs=2, multiple=True, metavar="KEY VALUE", help="Change a config key."
)
@options.device
@options.batch
@options.bands
@options.overwrite
def predict(
    model: str,
    inputs: tuple[str, ...],
    out: Path,
    to: str | None,
    min_score: float | None,
    area: Path | None,
    mosaic: str | None,
    tile: int | None,
    overlap: int | None,
    scales: tuple[float, ...],
    overrides: tuple[tuple[str, str], ...],
    device: str | None,
    batch: int | None,
    bands: tuple[int, ...],
    overwrite: bool,
) -> None:
    """Detect objects in images of any size: files, folders of them, or URLs.

    MODEL is a run folder, a .safetensors or .onnx file, or hf://OWNER/NAME.

    A stopped job continues when the same command is run again. Images that cannot be used are left
    out, and the exit status is then 1.

    \b
    aerodet predict runs/first/model.safetensors scene.tif --out found.gpkg
    """
    from aerodet import api
    from aerodet.formats.detection_set import describe_thresholds

    given = options.settings(
        TILES__SIZE=tile,
        TILES__OVERLAP=overlap,
        TEST__SCALES=scales,
        TEST__BATCH=batch,
        INPUT__BANDS=bands,
    )
    with one_job(device, [*chain(*overrides)]) as show:
        predictor = api.load(model, device, [*given, *chain(*overrides)])
        outcome = api.predict(
            predictor,
            inputs,
            out,
            to=to,
            min_score=min_score,
            area=area,
            mosaic=mosaic,
            overwrite=overwrite,
            progress=show,
        )
    if outcome is None:  # another process has written the output
        return
    click.echo(f"Wrote {outcome.detections} detections to {outcome.path}")
    basis = f"a confidence of at least {describe_thresholds(predictor.thresholds(min_score))}"
    if min_score is None and predictor.settings.thresholds:
        basis += " (the model's thresholds)"
    click.echo(_counts(outcome.counts, basis, outcome.likely_total))
    if outcome.failures:
        raise click.ClickException(
            f"Images left out: {len(outcome.failures)}. After fixing them, run the command again; "
            "the others will not be predicted twice."
        )


def _counts(counts: dict[str, int], basis: str, likely: tuple[float, float] | None) -> str:
    lines = [f"Objects found at {basis}: {sum(counts.values()):,}"]
    lines += [f"  {name}: {count:,}" for name, count in counts.items() if count]
    if likely and any(counts.values()):
        low, high = likely
        span = f"between {low:,} and {high:,}" if high < math.inf else f"at least {low:,}"
        lines.append(
            f"The true total is probably {span} (95% interval, from the held-out error "
            "and from the detections near the thresholds)."
        )
    return "\n".join(lines)
