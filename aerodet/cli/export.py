"""`aerodet export`."""

from pathlib import Path

import click

from aerodet.cli import options


@click.command()
@click.argument("model", type=options.PATH)
@click.option("--out", type=options.FILE, required=True, help="The .onnx file to write.")
@click.option("--tile", type=click.IntRange(32), help="The input's side.  [default: the model's]")
def export(model: Path, out: Path, tile: int | None) -> None:
    """Write MODEL as ONNX, for any batch size, after checking it against PyTorch.

    \b
    aerodet export runs/first/model.safetensors --out model.onnx
    """
    if out.suffix.lower() != ".onnx":
        raise click.BadParameter("the name must end in .onnx.", param_hint="--out")

    from aerodet import api
    from aerodet.engine.export import TEST_IMAGES, export_onnx

    given = options.settings(MODEL__PRECISION="fp32", TILES__SIZE=tile, TILES__OVERLAP=0)
    gaps = export_onnx(api.load(model, "cpu", given), out)
    click.echo(
        f"Wrote {out}. ONNX Runtime agrees with PyTorch to {gaps.pixels:.1g} px and "
        f"{gaps.score:.1g} in score on {gaps.images} of {TEST_IMAGES} test images."
    )
