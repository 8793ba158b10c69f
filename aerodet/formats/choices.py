"""The options for reading label files."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from aerodet.errors import AerodetError


@dataclass(frozen=True)
class LabelOptions:
    """How to read labels. The defaults suit most files.

    Attributes:
        format: read only labels of this format.
        point_size: the side of the box around a point; in metres on a georeferenced raster,
            else in pixels.
        layer: the layer of a GeoPackage, or the name of one of several vector files.
        class_field: the attribute that holds the class.
        area: the file that marks where the labels are complete. It is not read as labels, and
            a raster that it covers is kept even if no label lies on it.
        heading: the first side of a label of four corners is its object's front.
    """

    format: str | None = None
    point_size: float | None = None
    layer: str | None = None
    class_field: str | None = None
    area: Path | None = None
    heading: bool = False

    def __post_init__(self) -> None:
        if self.point_size is not None and not 0 < self.point_size < math.inf:
            raise AerodetError(f"--point-size must be a number above 0, not {self.point_size}.")

    def apply[T](self, read: Callable[[], T]) -> T:
        """Call a reader, which gets these options from `current_options`."""
        token = _current.set(self)
        try:
            return read()
        finally:
            _current.reset(token)


_current: ContextVar[LabelOptions | None] = ContextVar("label_options", default=None)


def current_options() -> LabelOptions:
    """Return the options of the labels that are being found or read."""
    return _current.get() or LabelOptions()
