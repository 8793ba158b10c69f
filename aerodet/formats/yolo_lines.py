"""The numbers after the class on a line of YOLO's labels, whose count alone is ambiguous."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from aerodet.errors import AerodetError
from aerodet.formats import values

LAYOUT = "Expected 'class cx cy w h' or 'class x1 y1 ... x4 y4', in fractions of the image."

_CONVERT = "Tools disagree about angles, so export the labels as 'class x1 y1 ... x4 y4'."
_SAMPLE_LINES = 200


class LineForm(NamedTuple):
    """What a data set's lines hold.

    Attributes:
        upright: they hold horizontal boxes.
        extra: the numbers at the end of each that are no part of the shape.
        refusal: why lines of six numbers cannot be read as triangles, if they cannot.
    """

    upright: bool
    extra: int = 0
    refusal: str = ""

    def corners(self, numbers: Sequence[float], size: tuple[int, int]) -> list[float]:
        if len(numbers) >= 4 + self.extra:
            numbers = numbers[: len(numbers) - self.extra]
        if len(numbers) == 5:
            raise AerodetError(
                "6 fields. The sixth field could be an angle, a confidence or a track id. "
                f"{_CONVERT} Otherwise remove that field."
            )
        if len(numbers) == 6 and self.refusal:
            raise AerodetError(self.refusal)
        if len(numbers) < 4 or len(numbers) % 2:
            raise AerodetError(f"{len(numbers) + 1} fields. {LAYOUT}")
        if not values.are_fractions([0, *numbers]):
            raise AerodetError(f"{max(numbers, key=abs):g} is far outside the image. {LAYOUT}")
        pixels = [value * size[index % 2] for index, value in enumerate(numbers)]
        if len(pixels) > 4:
            return pixels
        x, y, width, height = pixels
        return values.upright(x - width / 2, y - height / 2, width, height)


def sample_lines(texts: Iterable[str]) -> list[list[float]]:
    """Return the numbers after the class on the first lines of some label files."""
    lines = []
    for text in texts:
        for line in text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]:
            with suppress(AerodetError):  # reading the labels reports it
                lines.append(values.numbers(values.fields(line)[1:]))
    return [line for line in lines if len(line) >= 4]


def is_yolo(line: Sequence[float]) -> bool:
    """Whether these numbers start with a box in fractions of the image."""
    if values.are_fractions([0, *line]):
        return True
    # An angle or a track id may follow. Small whole numbers are pixels of another format.
    return values.are_fractions([0, *line[:4]]) and not all(map(float.is_integer, line[:4]))


def line_form(lines: Sequence[Sequence[float]], keypoint_values: int = 0) -> LineForm:
    """Tell the form from a sample. One line can fit a form by chance, but many do not."""
    lengths = set(map(len, lines))
    if keypoint_values or not lines:
        return LineForm(bool(keypoint_values), keypoint_values)
    if len(lengths) == 1 and all(map(_has_keypoints, lines)):
        return LineForm(True, max(lengths) - 4)
    if lengths == {6} and all(abs(math.hypot(*line[4:]) - 1) < 0.01 for line in lines):
        cause = "7 fields, which could be a triangle or a box with an angle's cosine and sine."
        return LineForm(False, refusal=f"{cause} {_CONVERT}")
    if all(map(_is_tracked, lines)):
        if len(lines) > 1 or lines[0][-1] > 1:
            return LineForm(lengths == {6}, 2)
        cause = "7 fields, which could be a triangle or a box with a confidence and a track id."
        return LineForm(False, refusal=f"{cause} {LAYOUT}")
    return LineForm(max(lengths) <= 5)


def _has_keypoints(line: Sequence[float]) -> bool:
    """Each keypoint is x, y and a visibility of 0, 1 or 2."""
    return len(line) > 4 and len(line) % 3 == 1 and set(line[6::3]) <= {0, 1, 2}


def _is_tracked(line: Sequence[float]) -> bool:
    """A tracker adds a confidence and a whole number from 1."""
    confidence, track = line[-2:]
    even = len(line) > 4 and len(line) % 2 == 0
    return even and 0 < confidence <= 1 <= track and track.is_integer()
