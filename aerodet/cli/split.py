"""`aerodet split`."""

from pathlib import Path

import click

from aerodet.cli import options
from aerodet.cli.console import progress
from aerodet.cli.label_options import with_label_options
from aerodet.formats.choices import LabelOptions


@click.command()
@click.argument("scenes", type=options.PATH)
@click.option("--out", type=options.FOLDER, required=True, help="A new or empty folder.")
@click.option("--size", type=click.IntRange(32), default=1024, help="Patch size in pixels.")
@click.option(
    "--overlap", type=click.IntRange(0), default=200, help="Overlap of patches in pixels."
)
@options.scales("At scale R, size and overlap are divided by R. Pixels are never resampled.", "1")
@click.option("--workers", type=click.IntRange(1), help="Threads.  [default: one per core]")
@options.bands
@with_label_options
def split(
    scenes: Path,
    out: Path,
    size: int,
    overlap: int,
    scales: tuple[float, ...],
    workers: int | None,
    bands: tuple[int, ...],
    label_options: LabelOptions,
) -> None:
    """Cut SCENES and their labels into patches, as MMRotate does.

    SCENES is a data set, one split, a benchmark's name, or images without labels. aerodet's own
    `train` and `predict` need no patches: they read tiles straight from the scenes.

    \b
    aerodet split DOTA/val --out patches --overlap 500 --scales 0.5,1,1.5
    """
    from aerodet.data.patching import check_empty, read_scenes, split_scenes

    splits = read_scenes(scenes, label_options)
    folders = [out] if len(splits) == 1 else [out / name for name in splits]
    for folder in folders:
        check_empty(folder)
    for part, folder in zip(splits.values(), folders, strict=True):
        with progress() as show:
            cut = split_scenes(
                part, folder, size, overlap, scales, bands=bands, workers=workers, progress=show
            )
        click.echo(f"Wrote {len(cut.patches)} patches of {len(cut.labels)} scenes to {folder}")
