"""The result of `Predictor.predict`, as a notebook uses it."""

import io
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import PIL.Image

from aerodet.conversion.label_output import LabelOutput
from aerodet.errors import AerodetError
from aerodet.formats import maps
from aerodet.formats.detections import check_destination, is_map, write_detections
from aerodet.geometry.objects import Objects
from aerodet.inference.settings import Settings
from aerodet.outputs import AnyPath, check_output
from aerodet.scenes.footprint import footprint
from aerodet.scenes.raster import ArrayRaster, Raster, open_raster
from aerodet.scenes.remote import is_url
from aerodet.scenes.scene import Header

_NOTEBOOK_SIDE = 1280


class Origin(NamedTuple):
    """The image that a prediction was made on, its model's settings and classes, and its area."""

    image: Any
    settings: Settings
    classes: list[str]
    area: Any = None

    @property
    def source(self) -> Any:
        """The image. A rasterio data set that was closed since is opened by its name."""
        return self.image.name if getattr(self.image, "closed", False) else self.image

    def open(self) -> Raster | ArrayRaster:
        return open_raster(self.source, **self.settings.raster_options)

    def footprints(self) -> list[Any]:
        bands = self.settings.bands
        return [footprint(Header.read(self.source, bands), bands, self.area)]


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Objects):
    """The detections in one image, most confident first, in its pixels. Index it like an array."""

    origin: Origin

    @classmethod
    def of(cls, detections: Objects, origin: Origin) -> "Prediction":
        return cls(**vars(detections), origin=origin)

    @property
    def counts(self) -> dict[str, int]:
        """The number of detections of each class that has any, largest first."""
        return dict(Counter(self.classes.tolist()).most_common())

    def picture(self, *, scores: bool = False, max_side: int = _NOTEBOOK_SIDE) -> PIL.Image.Image:
        """Draw the detections on the image, shrunk to at most `max_side` pixels."""
        from aerodet.visualization.scenes import Panel, draw_panels

        panels, classes = [Panel(None, self)], self.origin.classes
        with self.origin.open() as raster:
            pixels = draw_panels(raster, panels, classes, scores=scores, max_side=max_side)
        return PIL.Image.fromarray(pixels)

    def save(self, path: AnyPath, *, to: str | None = None, overwrite: bool = False) -> Path:
        """Write any format that `aerodet predict` does, or a .png or .jpg. Return the path.

        With `to`, a format of `convert`, write the image with these detections as its pre-labels.
        """
        path = Path(path)
        if to is not None:
            options = self.origin.settings.raster_options
            self._save_prelabels(LabelOutput(path, to, overwrite, True, options))
            return path
        with self.origin.open() as raster:
            name, inputs = "image", []
            if isinstance(raster, Raster):
                name, inputs = Path(raster.path).stem, raster.files
            if path.suffix.lower() in (".png", ".jpg", ".jpeg"):
                from aerodet.visualization.drawing import save_picture
                from aerodet.visualization.scenes import draw_scene

                check_output(path, inputs, overwrite=overwrite)
                picture = draw_scene(raster, None, self, self.origin.classes)
                save_picture(path, picture, overwrite=overwrite)
                return path
            check_destination(path, [name], on_map=True, inputs=inputs, overwrite=overwrite)
            georeferences = {name: maps.check_georeference(path, raster)} if is_map(path) else {}
        classes, upright = self.origin.classes, self.origin.settings.upright
        write_detections(
            path,
            [(name, self)],
            classes,
            upright=upright,
            georeferences=georeferences,
            footprints=self.origin.footprints,
            thresholds=dict.fromkeys(classes, 0),  # the thresholds are applied already
            overwrite=overwrite,
        )
        return path

    def _save_prelabels(self, output: LabelOutput) -> None:
        origin = self.origin
        source = origin.image.name if hasattr(origin.image, "closed") else origin.image
        with origin.open() as raster:
            if not (isinstance(raster, Raster) and (raster.files or is_url(source))):
                raise AerodetError(
                    "Pre-labels go with their image, and this one is only in memory. Save it, and "
                    "predict on the file."
                )
            source = source if is_url(source) else Path(source)
            name, header = Path(raster.path).stem, Header.of(source, raster)
            output.check([*raster.files], [name], origin.classes)
        output.check_image(header)
        output.write({"all": {name: (header, self)}}, origin.classes, not origin.settings.upright)

    def to_geodataframe(self) -> Any:
        """Return a GeoDataFrame in the raster's coordinate system, with the columns of a map."""
        try:
            import geopandas
        except ImportError:
            raise AerodetError("A GeoDataFrame needs: pip install geopandas") from None
        with self.origin.open() as raster:
            if raster.georeference is None:
                raise AerodetError(
                    f"{raster.path} has no georeference, so its objects have no map coordinates. "
                    "Their pixel coordinates are in `corners`."
                )
        with TemporaryDirectory() as folder:
            return geopandas.read_file(self.save(Path(folder, "detections.gpkg")))

    def __getitem__(self, rows: Any) -> "Prediction":
        return self.of(super().__getitem__(rows), self.origin)

    def __repr__(self) -> str:
        if not len(self):
            return "No detections"
        counts = ", ".join(f"{name} {count:,}" for name, count in self.counts.items())
        total = f"{len(self):,} detection{'s' * (len(self) > 1)}"
        return f"{total} ({counts}), confidence {self.scores.min():.2f} to {self.scores.max():.2f}"

    def _repr_png_(self) -> bytes | None:
        """Jupyter shows this, or the summary if the image can no longer be read."""
        try:
            self.picture().save(buffer := io.BytesIO(), "PNG")
        except AerodetError:
            return None
        return buffer.getvalue()
