"""`aerodet export`."""

from pathlib import Path

import click

from aerodet.cli import options


@click.command()
@click.argument("model")
@click.option("--out", type=options.FILE, required=True, help="The .onnx or .pth file to write.")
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

    `predict` and `evaluate` run the file without PyTorch. A name that ends in .pth gives a
    checkpoint for Detectron2's DefaultPredictor instead.

    \b
    aerodet export runs/first --out model.onnx
    """
    if out.suffix.lower() not in (".onnx", ".pth"):
        raise click.BadParameter("the name must end in .onnx or .pth.", param_hint="--out")
    if (as_pth := out.suffix.lower() == ".pth") and (tile or target):
        raise click.UsageError("--tile and --for apply only to ONNX files.")
    if model.lower().endswith(".onnx"):
        raise click.BadParameter("give a run folder or a .safetensors file.", param_hint="MODEL")

    from aerodet import api
    from aerodet.engine.export import TEST_IMAGES, export_onnx
    from aerodet.engine.model_file import export_pth
    from aerodet.engine.torch_backend import TorchBackend
    from aerodet.outputs import check_output

    check_output(out, [model], overwrite=overwrite)
    predictor = api.load(model, "cpu", ["MODEL.PRECISION", "fp32"])
    if as_pth:
        backend = TorchBackend.of(predictor)
        export_pth(out, backend.model, backend.cfg, predictor.classes, overwrite=overwrite)
        click.echo(f"Wrote {out}. Use it as MODEL.WEIGHTS, with the run's config.yaml.")
        return
    if tile:
        overlap = min(predictor.settings.overlap, tile // 2)
        predictor = predictor.with_settings(tile=tile, overlap=overlap)
    gaps = export_onnx(predictor, out, for_deepness=target == "deepness", overwrite=overwrite)
    click.echo(
        f"Wrote {out}. ONNX Runtime agrees with PyTorch to {gaps.pixels:.1g} px and "
        f"{gaps.score:.1g} in score on {gaps.images} of {TEST_IMAGES} test images."
    )
