"""`aerodet evaluate`."""

from dataclasses import replace
from pathlib import Path

import click

from aerodet.cli import options
from aerodet.cli.label_options import with_label_options
from aerodet.cli.torchrun import is_main_process, one_job
from aerodet.formats.choices import LabelOptions


@click.command()
@click.argument("model")
@click.argument("data")
@click.argument("overrides", nargs=-1, metavar="[KEY VALUE ...]")
@options.protocol
@options.iou
@options.json_file
@options.report
@options.names
@click.option("--scene-labels", type=options.PATH, help="With --names: the whole scenes' labels.")
@click.option("--area", type=options.FILE, help="A GIS file of polygons: score only inside them.")
@options.device
@options.batch
@options.bands
@options.overwrite
@with_label_options
def evaluate(
    model: str,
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
    overwrite: bool,
    label_options: LabelOptions,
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
    from aerodet.outputs import check_output

    inputs = [model, data, scene_labels, area]
    check_output(json_file, inputs, overwrite=overwrite, kind="score")
    check_output(report_folder and report_folder / "report.html", inputs, overwrite=overwrite)
    given = options.settings(TEST__PROTOCOL=protocol, TEST__BATCH=batch, INPUT__BANDS=bands)
    with one_job(device, overrides) as show:
        predictor = api.load(model, device, [*given, *overrides])
        report = api.evaluate(
            predictor,
            data,
            iou=iou,
            names=names,
            scene_labels=scene_labels,
            **vars(replace(label_options, area=area)),
            progress=show,
        )
    if not is_main_process():
        return
    click.echo(report)
    if json_file:
        report.save(json_file, overwrite=overwrite)
    if report_folder:
        from aerodet.visualization.page import write_report

        title, reading = f"{model} on {data}", predictor.settings.raster_options
        page = write_report(report, report_folder, title, overwrite=overwrite, **reading)
        click.echo(f"Wrote {page}")
