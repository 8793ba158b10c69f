"""What every label writer is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from aerodet.conversion.image_links import ImageLinker
from aerodet.geometry.objects import Objects
from aerodet.scenes.scene import Header


class Item(NamedTuple):
    """An image with its objects. `name` is its path in the output, without a suffix."""

    name: str
    header: Header
    objects: Objects

    @property
    def size(self) -> tuple[int, int]:
        return self.header.width, self.header.height


@dataclass(frozen=True)
class Dataset:
    """The labels to write, and where to.

    Attributes:
        splits: the images by split; under `all` if there are no splits.
        oriented: the boxes have an angle.
        predicted: the objects are detections, with a confidence.
        folder: where to write. It is moved to `destination` afterwards.
        raster_options: the arguments of `Raster` with which to read an image for a preview.
    """

    splits: Mapping[str, Sequence[Item]]
    classes: Sequence[str]
    oriented: bool
    predicted: bool
    folder: Path
    destination: Path
    images: ImageLinker
    raster_options: Mapping[str, Any] = field(default_factory=dict)

    def folder_of(self, split: str) -> Path:
        return self.folder if split == "all" else self.folder / split

    def add_image(self, item: Item, folder: Path) -> Path:
        """Put an image in a folder, and return its path."""
        return self.images.add(item.header.source, folder / item.name)


def save_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="\n")
