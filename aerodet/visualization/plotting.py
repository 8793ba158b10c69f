"""What all matplotlib figures share."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib.style

_STYLE = {
    "font.size": 9,
    "axes.titlesize": 9,
    "text.parse_math": False,  # a class named $x_1$ is no formula
    "svg.fonttype": "none",  # the browser sets the text, in any script
    "svg.hashsalt": "aerodet",  # the same score gives the same page
}


@contextmanager
def plain_style() -> Iterator[None]:
    """The context to build and save a figure in, whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield
