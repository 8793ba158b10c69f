"""Where labels or pre-labels go: what is checked before any work, and the writing itself."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from aerodet.conversion import to_dota, to_gpkg
from aerodet.conversion.dataset import Dataset, Item
from aerodet.conversion.image_links import ImageLinker, output_names
from aerodet.errors import AerodetError
from aerodet.formats.features import check_gdal_path
from aerodet.formats.registry import WRITTEN_FORMATS
from aerodet.geometry.objects import Objects
from aerodet.output_folders import check_folder, writing_folder
from aerodet.outputs import AnyPath, check_output, writing
from aerodet.progress import Progress, quietly
from aerodet.scenes.remote import is_url
from aerodet.scenes.scene import Header

Images = Mapping[str, tuple[Header, Objects]]
"""Each image and its objects, by id."""

_FILE_SUFFIXES = (".json", ".xml", ".zip", ".yaml", ".txt", ".csv", ".gpkg", ".geojson", ".shp")
# These tools show an image whole. Browsers and Qt cannot do that past these sizes.
_EDITORS = ("cvat", "label-studio", "labelme")
_MAX_SIDE, _MAX_PIXELS = 32_767, 16_384**2
_READ_BY_GDAL = ("dota", "coco", "gpkg")


@dataclass(frozen=True)
class LabelOutput:
    """A folder for a data set in one of `WRITTEN_FORMATS`, or one GeoPackage without its rasters.

    Attributes:
        predicted: the objects are a model's detections.
        raster_options: the arguments of `Raster` for images that a tool needs a preview of.
    """

    path: Path
    format: str
    overwrite: bool = False
    predicted: bool = False
    raster_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.format not in WRITTEN_FORMATS:
            choices = ", ".join(WRITTEN_FORMATS)
            raise AerodetError(f"Cannot write labels as '{self.format}'. Choose from: {choices}.")
        if not (self.is_file or self.path.is_dir()) and self.path.suffix.lower() in _FILE_SUFFIXES:
            raise AerodetError(
                f"{self.path}: --to {self.format} writes a folder with the labels and their "
                f"images. Give a folder, such as {self.path.with_suffix('')}."
            )

    @property
    def is_file(self) -> bool:
        return self.format == "gpkg" and self.path.suffix.lower() == ".gpkg"

    def check(
        self, inputs: Iterable[AnyPath | None], ids: Iterable[str] = (), classes: Sequence[str] = ()
    ) -> None:
        """Refuse to lose a file, and refuse image ids and classes that cannot be written."""
        output_names(ids)
        if self.format == "dota":
            to_dota.check_classes(classes)
        if self.format == "gpkg":
            check_gdal_path(self.path)
        if self.is_file:
            check_output(self.path, inputs, overwrite=self.overwrite, kind="labels")
        else:
            check_folder(self.path, inputs, overwrite=self.overwrite)

    def check_outside(self, folders: Iterable[Path]) -> None:
        """Refuse to put images where they would be found a second time among the input's."""
        for folder in [] if self.is_file else folders:
            if self.path.resolve().is_relative_to(folder.resolve()):
                raise AerodetError(
                    f"{self.path}: lies in {folder}, whose images would then be there twice. "
                    "Choose a folder outside it."
                )

    def check_image(self, header: Header) -> None:
        """Refuse an image that the format cannot hold, or that its tool cannot open."""
        if is_url(header.source) and not self.is_file:
            raise AerodetError(
                f"{header.path}: a data set needs its images on this computer. Download it, or "
                "write only a map: --to gpkg --out NAME.gpkg."
            )
        if self.format == "gpkg" and header.georeference is None:
            raise AerodetError(
                f"{header.path}: has no georeference, so its labels cannot go in a GeoPackage. "
                "Choose a format in pixels, such as cvat or dota."
            )
        width, height = header.width, header.height
        if self.format in _EDITORS and (
            max(width, height) > _MAX_SIDE or width * height > _MAX_PIXELS
        ):
            raise AerodetError(
                f"{header.path}: at {width:,} x {height:,} pixels it is too large to open in "
                f"{self.format}. Use --to gpkg and a GIS, or cut it first with `aerodet split`."
            )

    def write(
        self,
        splits: Mapping[str, Images],
        classes: Sequence[str],
        oriented: bool,
        progress: Progress = quietly,
    ) -> int:
        """Write the splits, or the one called `all`, and return the number of objects."""
        items = {
            split: [Item(name, *images[key]) for key, name in output_names(images).items()]
            for split, images in splits.items()
        }
        if self.is_file and len(items) > 1:
            raise AerodetError(
                f"{self.path}: one file cannot hold the splits {', '.join(items)}. Give a folder "
                "as --out, or convert one split."
            )
        if self.is_file:
            with writing(self.path, overwrite=self.overwrite, kind="labels") as partial:
                to_gpkg.write_file(partial, next(iter(items.values())), self.predicted)
        else:
            total = sum(map(len, items.values()))
            images = ImageLinker(
                self.format in _READ_BY_GDAL, lambda done: progress("Writing", done, total)
            )
            writer = import_module(f"aerodet.conversion.to_{self.format.replace('-', '_')}")
            with writing_folder(self.path, overwrite=self.overwrite) as folder:
                targets = folder, self.path, images, self.raster_options
                writer.write(Dataset(items, classes, oriented, self.predicted, *targets))
            images.report()
        return sum(len(item.objects) for part in items.values() for item in part)
