"""The label formats, by name.

A format is a module of this package with a function `find(path) -> list[Source]`, which returns
the labels of that format in a file or folder and an empty list if there are none. To add one,
write the module and name it in `FORMATS`.
"""

from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from aerodet.errors import AerodetError
from aerodet.formats.choices import LabelOptions

if TYPE_CHECKING:
    from aerodet.formats.sources import Source

# Where several formats suit a folder equally well, the earliest is taken.
FORMATS = (
    *("dota", "yolo", "voc", "coco", "vector", "labelme", "cvat", "label-studio", "csv"),
    *("hrsc", "fair1m", "visdrone", "ucas-aod"),
)
# Those that `aerodet.conversion` writes.
WRITTEN_FORMATS = ("dota", "yolo", "coco", "cvat", "label-studio", "labelme", "gpkg")


def find_sources(name: str, path: Path, options: LabelOptions | None = None) -> "list[Source]":
    """Return the labels of the format `name` in a file or folder, to be read with `options`."""
    if name not in FORMATS:
        raise AerodetError(f"Unknown label format '{name}'. Choose from: {', '.join(FORMATS)}.")
    options = options or LabelOptions()
    module = import_module(f"aerodet.formats.{name.replace('-', '_')}")
    sources = options.apply(partial(module.find, path))
    return [replace(source, parse=partial(options.apply, source.parse)) for source in sources]
