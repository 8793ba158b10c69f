"""`aerodet convert`."""

from pathlib import Path

import click

from aerodet.cli import options
from aerodet.cli.console import progress
from aerodet.cli.label_options import with_label_options
from aerodet.formats.choices import LabelOptions
from aerodet.formats.registry import WRITTEN_FORMATS


@click.command()
@click.argument("data", type=options.PATH)
@click.option(
    "--to",
    type=click.Choice(WRITTEN_FORMATS, case_sensitive=False),
    required=True,
    help="The format to write.",
)
@click.option("--out", type=options.PATH, required=True, help="A folder or, for gpkg, a file.")
@with_label_options
@options.overwrite
def convert(data: Path, to: str, out: Path, label_options: LabelOptions, overwrite: bool) -> None:
    """Write the labels of DATA in another format.

    DATA is a data set, one split or a benchmark's name. The output has the same splits, and links
    to the images instead of copies. `aerodet train` reads it.

    \b
    aerodet convert my_data --to cvat --out my_data_cvat
    """
    from aerodet.conversion import converting

    with progress() as show:
        result = converting.convert(
            data,
            out,
            to,
            format=label_options.format,
            point_size=label_options.point_size,
            layer=label_options.layer,
            class_field=label_options.class_field,
            heading=label_options.heading,
            overwrite=overwrite,
            progress=show,
        )
    click.echo(f"Wrote {to} labels to {result.path}")
    for split, images in result.images.items():
        click.echo(f"  {split}: {result.objects[split]:,} objects in {images:,} images")
