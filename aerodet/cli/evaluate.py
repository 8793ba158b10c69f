"""`aerodet evaluate`."""

from pathlib import Path

import click

from aerodet.cli import options
from aerodet.cli.console import progress


@click.command()
@click.argument("model", type=options.PATH)
@click.argument("data")
@click.argument("overrides", nargs=-1, metavar="[KEY VALUE ...]")
@options.protocol
@options.iou
@options.json_file
@options.report
@options.names
@click.option("--scene-labels", type=options.PATH, help="With --names: the uncut scenes' labels.")
@click.option("--area", type=options.FILE, help="Polygons on the ground: score only inside them.")
@options.device
@options.batch
@options.bands
@options.label_format
def evaluate(
    model: Path,
    data: str,
    overrides: tuple[str, ...],
    protocol: str | None,
    iou: float | None,
    json_file: Path | None,
    report_folder: Path | None,
    names: str | None,
    scene_labels: Path | None,
    area: Path | None,
    device: str | None,
    batch: int | None,
    bands: tuple[int, ...],
    label_format: str | None,
) -> None:
    """Score MODEL on the whole images of DATA.

    DATA is one split, a folder whose val/ split is used, or a registered name. Patches that
    `aerodet split` wrote, or that --names declares, are merged and scored as whole scenes.

    \b
    aerodet evaluate runs/first/model.safetensors my_data --protocol dota-v1.0
    """
    if (names is None) != (scene_labels is None):
        raise click.UsageError("--names and --scene-labels go together.")

    from aerodet import api

    given = options.settings(TEST__PROTOCOL=protocol, TEST__BATCH=batch, INPUT__BANDS=bands)
    predictor = api.load(model, device, [*given, *overrides])
    with progress() as show:
        report = api.evaluate(
            predictor,
            data,
            iou=iou,
            format=label_format,
            names=names,
            scene_labels=scene_labels,
            area=area,
            progress=show,
        )
    click.echo(report)
    if json_file:
        report.save(json_file)
    if report_folder:
        from aerodet.visualization.page import write_report

        title, reading = f"{model} on {data}", predictor.settings.raster_options
        click.echo(f"Wrote {write_report(report, report_folder, title, **reading)}")
