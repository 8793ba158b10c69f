"""`aerodet visualize`."""

from pathlib import Path

import click

from aerodet.cli import options
from aerodet.cli.console import progress


@click.command()
@click.argument("inputs", nargs=-1, required=True, type=options.PATH, metavar="IMAGE...")
@click.option("--labels", type=options.PATH, help="A label file, or a folder of them.")
@click.option("--detections", type=options.PATH, help="What `aerodet predict` wrote.")
@click.option("--out", type=options.FOLDER, required=True, help="The folder for the pictures.")
@click.option(
    "--min-score", type=click.FloatRange(0, 1), default=0.3, help="Hide fainter detections."
)
@options.bands
@options.label_format
def visualize(
    inputs: tuple[Path, ...],
    labels: Path | None,
    detections: Path | None,
    out: Path,
    min_score: float,
    bands: tuple[int, ...],
    label_format: str | None,
) -> None:
    """Draw labels, detections or both on images, or on folders of images.

    \b
    aerodet visualize my_data/val/images --labels my_data/val --detections found --out pictures
    """
    from aerodet.formats.records import collect_images
    from aerodet.visualization.files import draw_files

    if labels is None and detections is None:
        raise click.UsageError("Give --labels, --detections or both.")
    with progress() as show:
        written = draw_files(
            collect_images(inputs), labels, detections, out, min_score, bands, show, label_format
        )
    click.echo(f"Wrote {written[0] if len(written) == 1 else f'{len(written)} pictures to {out}'}")
