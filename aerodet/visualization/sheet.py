"""The layout of a model's figure: the tile, and a row of close-ups for each object."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from aerodet.geometry.boxes import Floats
from aerodet.visualization.crops import square_around
from aerodet.visualization.model_figures import Sample

# In inches.
_GAP, _MARGIN, _TILE, _NAMES, _HEADINGS, _LINE = 0.05, 0.25, 3.6, 1.15, 0.55, 0.19
_BAR = 0.6

_LETTERS_PER_INCH = 12.5


class Sheet:
    """A titled grid, to the right of the tile in which the chosen objects are numbered.

    Args:
        chosen: the sample's objects that get a row.
        groups: each heading with the titles of the columns below it.
        first_row: the name of an extra row above the objects', if one is wanted.
        side: of one cell, in inches.

    Attributes:
        cells: the axes, by row and then by column across all groups.
    """

    def __init__(
        self,
        sample: Sample,
        title: str,
        caption: str,
        chosen: Sequence[int],
        groups: Mapping[str, Sequence[str]],
        first_row: str = "",
        side: float = 1.15,
    ) -> None:
        self.sample, step = sample, side + _GAP
        names = [first_row] if first_row else []
        names += [f"{n}: {sample.objects.classes[row]}" for n, row in enumerate(chosen, 1)]
        left = _MARGIN + _TILE + _NAMES
        self._width = left + sum(len(titles) * step + _MARGIN for titles in groups.values())
        lines = textwrap.wrap(caption, int(_LETTERS_PER_INCH * (self._width - 2 * _MARGIN)))
        top = 0.65 + _LINE * len(lines) + _HEADINGS
        self._height = top + max(len(names) * step, _TILE + _BAR) + _MARGIN
        self.figure = Figure((self._width, self._height), dpi=110)
        self._text(_MARGIN, _MARGIN, title, size=13, weight="bold", va="top")
        self._text(_MARGIN, 0.58, "\n".join(lines), size=10, va="top")
        self._tile = self._axes(_MARGIN, top, _TILE)
        self._overview(self._tile, chosen)
        self._text(_MARGIN, top - 0.08, textwrap.fill(sample.name, 48, max_lines=2))

        for row, name in enumerate(names):
            text = textwrap.fill(name, 14, max_lines=4)
            self._text(left - 0.08, top + row * step + side / 2, text, ha="right", va="center")
        self.cells: list[list[Axes]] = [[] for _ in names]
        for heading, titles in groups.items():
            middle = left + len(titles) * step / 2
            self._text(middle, top - 0.3, heading, ha="center", weight="bold")
            for column in titles:
                self._text(left + side / 2, top - 0.08, column, ha="center")
                for row, cells in enumerate(self.cells):
                    cells.append(self._axes(left, top + row * step, side))
                left += step
            left += _MARGIN

    def show(self, axes: Axes, around: Floats | None = None) -> None:
        """Fill a cell with the whole tile, or with the part of it `around` some corners."""
        if around is None:
            origin, side = np.zeros(2), float(max(self.sample.pixels.shape[:2]))
        else:
            origin, side = square_around(around, margin=1.4, min_side=24)
        size = np.array(self.sample.pixels.shape[1::-1])
        x0, y0 = low = np.floor(origin).clip(0, size - 1).astype(int)
        x1, y1 = np.ceil(origin + side).clip(low + 1, size).astype(int)
        part = self.sample.pixels[y0:y1, x0:x1, :3]
        axes.add_artist(Rectangle((0, 0), 1, 1, fc="0.15", transform=axes.transAxes, zorder=-1))
        axes.imshow(part, extent=(x0, x1, y1, y0), interpolation="bilinear")
        axes.set(xlim=(origin[0], origin[0] + side), ylim=(origin[1] + side, origin[1]))

    def colour_bar(self, colours: ScalarMappable, label: str, ticks: Sequence[float]) -> None:
        """Explain a colour scale below the tile."""
        axes = self._tile.inset_axes((0, -0.08, 1, 0.04))
        self.figure.colorbar(
            colours, axes, orientation="horizontal", label=label, ticks=ticks, format="%g"
        )
        axes.minorticks_off()

    def _overview(self, axes: Axes, chosen: Sequence[int]) -> None:
        corners = self.sample.objects.corners
        self.show(axes)
        outline(axes, corners, "white", 0.6)
        outline(axes, corners[list(chosen)], "yellow", 1.2)
        side = max(self.sample.pixels.shape[:2])
        for number, row in enumerate(chosen, 1):
            # Each number lies in another direction, so that those of neighbours stay apart.
            direction = np.array([np.sin(1.2 * number), -np.cos(1.2 * number)])
            corner = corners[row, np.argmax(corners[row] @ direction)]
            x, y = (corner + 0.07 * side * direction).clip(0.03 * side, 0.97 * side)
            axes.plot([corner[0], x], [corner[1], y], color="yellow", linewidth=0.8)
            position = {"ha": "center", "va": "center", "transform": axes.transData}
            badge(axes, str(number), "yellow", x=x, y=y, **position)

    def _axes(self, x: float, y: float, side: float) -> Axes:
        width, height = self._width, self._height
        axes = self.figure.add_axes(
            (x / width, 1 - (y + side) / height, side / width, side / height)
        )
        axes.set_axis_off()
        return axes

    def _text(self, x: float, y: float, text: str, **style: Any) -> None:
        self.figure.text(x / self._width, 1 - y / self._height, text, **style)


def outline(axes: Axes, corners: Floats, colour: Any, width: float, dashes: str = "-") -> None:
    """Draw (N, 4, 2) corners, in one colour or in one each."""
    shapes = PolyCollection(
        list(corners), facecolors="none", edgecolors=colour, linewidths=width, linestyles=dashes
    )
    axes.add_collection(shapes, autolim=False)


def badge(axes: Axes, text: str, colour: Any, **position: Any) -> None:
    """Write on a patch of colour, by default in the top left corner."""
    corner: dict[str, Any] = {"x": 0.03, "y": 0.97, "va": "top", "transform": axes.transAxes}
    patch = {"facecolor": colour, "edgecolor": "none", "pad": 1.2}
    axes.text(s=text, size=8, bbox=patch, **corner | position)
