"""`aerodet export`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import click

from aerodet.cli import options
from aerodet.cli.console import progress
from aerodet.cli.label_options import with_label_options
from aerodet.formats.choices import LabelOptions

if TYPE_CHECKING:
    from aerodet.inference.predictor import Predictor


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
    help="Write the model for Deepness, the QGIS plug-in.",
)
@click.option(
    "--int8",
    "data",
    type=options.PATH,
    metavar="DATA",
    help="Quantise to int8. One part of these labelled images is used for calibration, and "
    "another to compare its accuracy with fp32.",
)
@options.overwrite
@with_label_options
def export(
    model: str,
    out: Path,
    tile: int | None,
    target: str | None,
    data: Path | None,
    overwrite: bool,
    label_options: LabelOptions,
) -> None:
    """Write MODEL as ONNX, with all its settings, after checking it against PyTorch.

    `predict` and `evaluate` run the file without PyTorch. A name that ends in .pth gives a
    checkpoint for Detectron2's DefaultPredictor instead.

    \b
    aerodet export runs/first --out model.onnx
    """
    if out.suffix.lower() not in (".onnx", ".pth"):
        raise click.BadParameter("the name must end in .onnx or .pth.", param_hint="--out")
    if (as_pth := out.suffix.lower() == ".pth") and (tile or target or data):
        raise click.UsageError("--tile, --for and --int8 apply only to ONNX files.")
    if target and data:
        raise click.UsageError("--int8 cannot be used with --for.")
    if model.lower().endswith(".onnx"):
        raise click.BadParameter("give a run folder or a .safetensors file.", param_hint="MODEL")

    from aerodet import api
    from aerodet.engine.export import TEST_IMAGES, export_onnx
    from aerodet.engine.model_file import export_pth
    from aerodet.engine.torch_backend import TorchBackend
    from aerodet.outputs import check_output

    check_output(out, [model, data], overwrite=overwrite)
    predictor = api.load(model, "cpu", ["MODEL.PRECISION", "fp32"])
    if as_pth:
        backend = TorchBackend.of(predictor)
        export_pth(out, backend.model, backend.cfg, predictor.classes, overwrite=overwrite)
        click.echo(f"Wrote {out}. Use it as MODEL.WEIGHTS, with the run's config.yaml.")
        return
    if tile:
        overlap = min(predictor.settings.overlap, tile // 2)
        predictor = predictor.with_settings(tile=tile, overlap=overlap, max_tile=0)
    if data:
        _export_int8(predictor, out, data, label_options, overwrite)
        return
    difference = export_onnx(predictor, out, for_deepness=target == "deepness", overwrite=overwrite)
    click.echo(
        f"Wrote {out}. ONNX Runtime agrees with PyTorch to {difference.pixels:.1g} px and "
        f"{difference.score:.1g} in score on {difference.images} of {TEST_IMAGES} test images."
    )


def _export_int8(
    predictor: "Predictor", out: Path, data: Path, label_options: LabelOptions, overwrite: bool
) -> None:
    from aerodet.engine.export import export_onnx
    from aerodet.planning.calibration_data import divide

    splits = divide(predictor, data, label_options)
    with TemporaryDirectory() as folder, progress() as show:
        export_onnx(predictor, fp32 := Path(folder) / out.name)
        from aerodet.engine.quantization import export_int8  # export_onnx checks for `onnx`

        comparison = export_int8(fp32, out, *splits, show, overwrite=overwrite)
    click.echo(f"Wrote {out}. {comparison}")
