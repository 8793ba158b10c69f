"""Writing DOTA's layout: `images/` and `labelTxt/` for each split."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from aerodet.conversion.dataset import Dataset, save_text
from aerodet.errors import AerodetError
from aerodet.formats.dota import as_text, parse_line

logger = logging.getLogger(__name__)


def check_classes(classes: Sequence[str]) -> None:
    for name in classes:
        with suppress(AerodetError):
            if parse_line(f"0 0 9 0 9 9 0 9 {_one_word(name)} 0")[1] == _one_word(name):
                continue
        raise AerodetError(
            f"DOTA's files cannot hold the class {name!r}, since its punctuation would be read as "
            "the end of a field. Choose another format."
        )


def write(data: Dataset) -> None:
    if spaced := [name for name in data.classes if name != _one_word(name)]:
        logger.info(
            "DOTA's tools split lines at spaces, so classes such as '%s' are written with hyphens.",
            spaced[0],
        )
    for split, items in data.splits.items():
        for item in items:
            data.add_image(item, data.folder_of(split) / "images")
            names = np.array([_one_word(name) for name in item.objects.classes.tolist()], str)
            text = as_text(replace(item.objects, classes=names))
            save_text(data.folder_of(split) / "labelTxt" / f"{item.name}.txt", text)


def _one_word(name: str) -> str:
    return "-".join(name.split())
