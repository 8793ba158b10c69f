"""The options of every command that reads labels."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from aerodet.formats.choices import LabelOptions
from aerodet.formats.registry import FORMATS


def with_label_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options to a command, which gets them as one argument, `label_options`."""

    @click.option(
        "--format",
        type=click.Choice(FORMATS, case_sensitive=False),
        help="The format of the labels.  [default: recognised from the files]",
    )
    @click.option(
        "--point-size",
        type=click.FloatRange(0, min_open=True),
        metavar="S",
        help="For labels that are points: the objects' size, in metres on a georeferenced raster, "
        "else in pixels.",
    )
    @click.option("--layer", metavar="NAME", help="The GIS layer that holds the labels.")
    @click.option(
        "--class-field",
        metavar="NAME",
        help="The GIS attribute that holds the class.  [default: class, label or a similar name]",
    )
    @click.option(
        "--heading",
        is_flag=True,
        help="The first side of each box, from corner 1 to corner 2, is its object's front.",
    )
    @wraps(command)
    def run(**arguments: Any) -> None:
        names = "format", "point_size", "layer", "class_field", "heading"
        options = LabelOptions(**{name: arguments.pop(name) for name in names})
        command(label_options=options, **arguments)

    return run
