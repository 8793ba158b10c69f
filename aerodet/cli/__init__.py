"""The `aerodet` command. Each subcommand imports what it needs when it runs, so help is instant."""

import io
import sys

import click

from aerodet import __version__, allocator
from aerodet.cli.check import check
from aerodet.cli.console import reporting
from aerodet.cli.convert import convert
from aerodet.cli.count import count
from aerodet.cli.demo import demo
from aerodet.cli.evaluate import evaluate
from aerodet.cli.export import export
from aerodet.cli.merge import merge
from aerodet.cli.predict import predict
from aerodet.cli.score import score
from aerodet.cli.split import split
from aerodet.cli.train import train
from aerodet.cli.visualize import visualize


@click.group(
    commands=[
        demo,
        check,
        train,
        evaluate,
        predict,
        count,
        convert,
        split,
        merge,
        score,
        visualize,
        export,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__)
@click.pass_context
def main(context: click.Context) -> None:
    """Detect tiny and oriented objects in aerial images. Start with `aerodet demo --out DIR`."""
    allocator.allow_tuning()
    # The encoding of a redirected output may lack the letters of a class name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    context.with_resource(reporting())
