"""`aerodet merge`."""

from pathlib import Path

import click

from aerodet.cli import options


@click.command()
@click.argument("source", type=options.PATH, metavar="PATCH_DETECTIONS")
@click.option(
    "--out",
    type=options.PATH,
    required=True,
    help="A folder for DOTA's Task files, a .zip for DOTA's server, or a .json for COCO results.",
)
@click.option("--manifest", type=options.PATH, help="The manifest.json that `aerodet split` wrote.")
@options.names
@click.option(
    "--iou",
    type=click.FloatRange(0, 1),
    default=0.1,
    help="The IoU threshold of NMS: of two boxes of a class that overlap more, only "
    "the more confident is kept.",
)
@options.overwrite
def merge(
    source: Path, out: Path, manifest: Path | None, names: str | None, iou: float, overwrite: bool
) -> None:
    """Join any detector's results on patches into results on whole scenes.

    \b
    aerodet merge patch_detections --manifest patches/manifest.json --out submission.zip
    """
    from aerodet.evaluation.merging import merge_patches
    from aerodet.formats.detections import check_destination, read_detections, write_detections
    from aerodet.formats.patches import MANIFEST, patches_from_names, read_manifest
    from aerodet.formats.task1 import files_in

    if (manifest is None) == (names is None):
        raise click.UsageError("Say where the patches lie, with either --manifest or --names.")
    inputs = [source, *files_in(source), manifest, manifest and manifest / MANIFEST]
    check_destination(out, inputs=inputs, overwrite=overwrite)
    detections = read_detections(source)
    patches = (
        read_manifest(manifest).patches
        if manifest
        else patches_from_names(detections.images, str(names))
    )
    merged = merge_patches(detections, patches, iou)
    count = write_detections(
        out,
        merged.items(),
        detections.classes,
        upright=detections.upright,
        thresholds=detections.thresholds,
        overwrite=overwrite,
    )
    before = sum(map(len, detections.images.values()))
    click.echo(f"Kept {count} of {before} detections, in {len(merged)} scenes. Wrote {out}")
