"""`aerodet export`."""

from pathlib import Path

import click

from aerodet.cli import options


@click.command()
@click.argument("model")
@click.option("--out", type=options.FILE, required=True, help="The .onnx file to write.")
@click.option(
    "--tile", type=click.IntRange(32), help="Tile size in pixels.  [default: the model's]"
)
@click.option(
    "--for",
    "target",
    type=click.Choice(["deepness"]),
    help="Write the form that Deepness, the QGIS plug-in, takes.",
)
@options.overwrite
def export(model: str, out: Path, tile: int | None, target: str | None, overwrite: bool) -> None:
    """Write MODEL as ONNX, with all its settings, after checking it against PyTorch.

    `predict` and `evaluate` run the file without PyTorch.

    \b
    aerodet export runs/first --out model.onnx
    """
    if out.suffix.lower() != ".onnx":
        raise click.BadParameter("the name must end in .onnx.", param_hint="--out")
    if model.lower().endswith(".onnx"):
        raise click.BadParameter("give a run folder or a .safetensors file.", param_hint="MODEL")

    from aerodet import api
    from aerodet.engine.export import TEST_IMAGES, export_onnx
    from aerodet.outputs import check_output

    check_output(out, [model], overwrite=overwrite)
    predictor = api.load(model, "cpu", ["MODEL.PRECISION", "fp32"])
    if tile:
        overlap = min(predictor.settings.overlap, tile // 2)
        predictor = predictor.with_settings(tile=tile, overlap=overlap)
    gaps = export_onnx(predictor, out, for_deepness=target == "deepness", overwrite=overwrite)
    click.echo(
        f"Wrote {out}. ONNX Runtime agrees with PyTorch to {gaps.pixels:.1g} px and "
        f"{gaps.score:.1g} in score on {gaps.images} of {TEST_IMAGES} test images."
    )
