"""The options that several commands share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
FILE = click.Path(dir_okay=False, path_type=Path)
OVERLAP = click.FloatRange(0, 1, min_open=True, max_open=True)


def _numbers(kind: type, example: str) -> Callable[..., tuple[Any, ...]]:
    def parse(_: click.Context, __: click.Parameter, text: str | None) -> tuple[Any, ...]:
        try:
            numbers = tuple(map(kind, text.split(","))) if text else ()
            if all(0 < number < math.inf for number in numbers):
                return numbers
        except ValueError:
            pass
        raise click.BadParameter(f"give numbers above 0, such as {example}.")

    return parse


def scales(meaning: str, default: str | None = None) -> Callable[..., Any]:
    parse = _numbers(float, "0.5,1,1.5")
    return click.option("--scales", default=default, callback=parse, metavar="R,...", help=meaning)


model = click.option(
    "--model",
    metavar="NAME_OR_YAML",
    help="igoformer or qodetr (as in the papers); either with -plus (our recipe) or -small (for "
    "a CPU); igoformer-nano (the fastest); igoformer-tiny; or a config file.",
)
device = click.option(
    "--device", help="cpu, cuda, cuda:N or, for ONNX, openvino.  [default: the best available]"
)
batch = click.option("--batch", type=click.IntRange(1), help="Batch size, in tiles.")
bands = click.option(
    "--bands",
    callback=_numbers(int, "1,2,3,4"),
    metavar="R,G,B,...",
    help="The raster bands to use, counted from 1: red, green, blue, then any others. With one or "
    "two bands, the first is read as grey.",
)
protocol = click.option(
    "--protocol",
    metavar="NAME",
    help="The scoring rules: default, dota-v1.0, dota-v1.5, dota-v2.0, dior-r, coco or ai-tod.  "
    "[default: the data set's]",
)
iou = click.option(
    "--iou",
    type=OVERLAP,
    help="The IoU threshold of mAP.  [default: 0.5; 0.50 to 0.95 under coco and ai-tod]",
)
names = click.option(
    "--names",
    type=click.Choice(["devkit", "mmrotate"]),
    help="The images are patches that this tool cut and named.",
)
json_file = click.option("--json", "json_file", type=FILE, help="Also write the result as JSON.")
report = click.option(
    "--report", "report_folder", type=FOLDER, help="A folder for report.html, with plots."
)
overwrite = click.option(
    "--overwrite",
    is_flag=True,
    help="Replace an output even if it was changed or is not aerodet's. Inputs are never replaced.",
)
labelled_area = click.option(
    "--area",
    type=FILE,
    help="Polygons within which every object is labelled.  [default: estimated from the labels]",
)


def settings(**values: object) -> list[object]:
    """Turn the options that were given into config overrides. `A__B` stands for the key `A.B`."""
    given = {key.replace("__", "."): v for key, v in values.items() if v not in (None, ())}
    return [part for pair in given.items() for part in pair]
