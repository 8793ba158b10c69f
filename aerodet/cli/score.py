"""`aerodet score`."""

from dataclasses import replace
from pathlib import Path

import click

from aerodet.cli import options
from aerodet.cli.label_options import with_label_options
from aerodet.formats.choices import LabelOptions


@click.command()
@click.argument("labels", type=options.PATH)
@click.argument("detections", type=options.PATH)
@options.protocol
@options.iou
@click.option("--area", type=options.FILE, help="A GIS file of polygons: score only inside them.")
@options.json_file
@options.report
@options.bands
@options.overwrite
@with_label_options
def score(
    labels: Path,
    detections: Path,
    protocol: str | None,
    iou: float | None,
    area: Path | None,
    json_file: Path | None,
    report_folder: Path | None,
    bands: tuple[int, ...],
    overwrite: bool,
    label_options: LabelOptions,
) -> None:
    """Score any detector's DETECTIONS on whole images against LABELS.

    LABELS is a path or a benchmark's name. DETECTIONS is a folder or a zip of Task1_<class>.txt or
    Task2_<class>.txt files, COCO results, or a map. A map is scored in the area that it covers.

    \b
    aerodet score DOTA/val/labelTxt detections --protocol dota-v1.0
    """
    from aerodet.evaluation.file_scoring import score_files
    from aerodet.formats.task1 import files_in
    from aerodet.outputs import check_output

    inputs = [labels, detections, area, *files_in(detections)]
    check_output(json_file, inputs, overwrite=overwrite, kind="score")
    check_output(report_folder and report_folder / "report.html", inputs, overwrite=overwrite)
    report = score_files(
        labels, detections, protocol, iou, options=replace(label_options, area=area)
    )
    click.echo(report)
    if json_file:
        report.save(json_file, overwrite=overwrite)
    if report_folder:
        from aerodet.visualization.page import write_report

        title = f"{detections} on {labels}"
        page = write_report(report, report_folder, title, overwrite=overwrite, bands=bands)
        click.echo(f"Wrote {page}")
