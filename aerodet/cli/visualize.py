"""`aerodet visualize`."""

from dataclasses import replace
from pathlib import Path

import click

from aerodet.cli import options
from aerodet.cli.console import progress
from aerodet.cli.label_options import with_label_options
from aerodet.formats.choices import LabelOptions


@click.command()
@click.argument("inputs", nargs=-1, required=True, type=options.PATH, metavar="IMAGE...")
@click.option("--labels", type=options.PATH, help="A label file, or a folder of them.")
@click.option(
    "--detections",
    type=options.PATH,
    multiple=True,
    help="What `aerodet predict` wrote. Give it several times to compare models side by side.",
)
@click.option("--model", metavar="MODEL", help="A model file to run on the images.")
@click.option(
    "--figure",
    "figures",
    type=click.Choice(["detections", "matching", "correlations", "anchors"]),
    multiple=True,
    help="A figure to draw for --model.  [default: all that the model has]",
)
@click.option("--out", type=options.FOLDER, required=True, help="The folder for the pictures.")
@click.option(
    "--min-score",
    type=click.FloatRange(0, 1),
    help="Minimum confidence.  [default: none for a map; else the model's thresholds, or 0.3]",
)
@click.option("--area", type=options.FILE, help="A GIS file of polygons: score only inside them.")
@click.option("--scores", is_flag=True, help="Write each detection's confidence beside it.")
@click.option("--protocol", metavar="NAME", default="default", help="The scoring rules.")
@click.option("--iou", type=options.OVERLAP, default=0.5, help="The IoU threshold of a hit.")
@options.device
@options.batch
@options.bands
@options.overwrite
@with_label_options
def visualize(
    inputs: tuple[Path, ...],
    labels: Path | None,
    detections: tuple[Path, ...],
    model: str | None,
    figures: tuple[str, ...],
    out: Path,
    min_score: float | None,
    area: Path | None,
    scores: bool,
    protocol: str,
    iou: float,
    device: str | None,
    batch: int | None,
    bands: tuple[int, ...],
    overwrite: bool,
    label_options: LabelOptions,
) -> None:
    """Draw labels, detections or a model's intermediate results on images, or on folders of them.

    With --labels, detections are shown as hits (true positives), misses and false positives.

    \b
    aerodet visualize my_data/val/images --labels my_data/val --detections found --out pictures
    aerodet visualize scene.tif --model runs/first/model.safetensors --out pictures
    """
    from aerodet.evaluation.file_scoring import LabelFiles
    from aerodet.formats.records import collect_images
    from aerodet.visualization.pictures import draw_files

    if figures and not model:
        raise click.UsageError("--figure needs --model.")
    if not (labels or detections or model):
        raise click.UsageError("Give --labels, --detections or --model.")
    if "matching" in figures and not labels:
        raise click.UsageError("--figure matching needs --labels.")
    images, view = collect_images(inputs), None
    if model:
        from aerodet import api

        given = options.settings(TEST__BATCH=batch, INPUT__BANDS=bands)
        view = api.view(api.load(model, device, given), model, figures)
    with progress() as show:
        written, failed = draw_files(
            images,
            out,
            show,
            labels=LabelFiles(labels, replace(label_options, area=area)) if labels else None,
            detections=detections,
            model=view,
            min_score=min_score,
            area=area,
            bands=bands,
            protocol=protocol,
            iou=iou,
            scores=scores,
            heading=label_options.heading,
            overwrite=overwrite,
        )
    if not written:
        raise click.ClickException("There was nothing to draw.")
    click.echo(f"Wrote {written[0] if len(written) == 1 else f'{len(written)} pictures to {out}'}")
    if failed:
        raise click.ClickException(f"Images left out: {len(failed)}.")
