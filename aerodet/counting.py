"""Counts and densities of detections, per class and zone."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, runtime_checkable

import numpy as np
import shapely
from numpy.typing import NDArray
from rasterio.crs import CRS
from tabulate import tabulate

from aerodet.errors import AerodetError
from aerodet.formats import features, maps, spreadsheets
from aerodet.formats.detection_set import describe_thresholds
from aerodet.formats.detections import located, read_detections
from aerodet.formats.map_reading import MapLayer, class_spelling, read_objects
from aerodet.formats.patches import PATCH_NAME
from aerodet.formats.zones import Zones
from aerodet.geometry.boxes import Floats
from aerodet.outputs import AnyPath, check_output, writing

logger = logging.getLogger(__name__)

NO_ZONE = "(no zone)"

_PRINTED_ROWS = 60
# A zone counts as fully covered if this share of it was predicted.
_WHOLE = 0.999
_MAX_COLUMNS = 1990  # SQLite's limit, less some for the GeoPackage's own
# A zone's attribute gets `zone_` before its name if the table or a GeoPackage needs that name.
_RESERVED = ("zone", "class", "count", "area_ha", "covered_ha", "per_ha", "fid", "geom")

_Detections = tuple[list[str], Floats, dict[str, float]]
"""Each object's class and confidence, and each class's minimum confidence."""


@dataclass(frozen=True, eq=False)
class Counts:
    """How many objects there are of K classes, in all and in Z zones. Printing it gives a table.

    Attributes:
        totals: the number of objects by class. Each counts once, even where zones overlap.
        in_zones: (Z, K) objects whose centre lies in each zone.
        outside: (K,) objects in no zone.
        hectares: (Z,) the zones' areas on the ground.
        covered: (Z,) the hectares of each zone that were predicted, or NaN if the map does not say.
    """

    totals: dict[str, int]
    zones: Zones | None
    in_zones: NDArray[np.int64]
    outside: NDArray[np.int64]
    hectares: Floats
    covered: Floats
    inputs: tuple[Path, ...]

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield the rows of the CSV file: one per class, or one per zone and class."""
        if self.zones is None:
            yield from ({"class": name, "count": total} for name, total in self.totals.items())
            return
        columns, table, areas, basis = self._by_zone(self.zones)
        for row, counts in enumerate(table.tolist()):
            zone = {name: column[row] for name, column in columns.items()}
            figures = {name: _rounded(column[row]) for name, column in areas.items()}
            for name, number in zip(self.totals, counts, strict=True):
                density = {"per_ha": _rounded(number / basis[row])}
                yield zone | {"class": name, "count": number} | figures | density

    def save(self, path: AnyPath, *, overwrite: bool = False) -> None:
        """Write a .csv table, or a .gpkg layer with one feature per zone."""
        check_table(path := Path(path), self.inputs, overwrite=overwrite)
        with writing(path, overwrite=overwrite, kind="counts") as partial:
            (self._write_csv if path.suffix.lower() == ".csv" else self._write_layer)(partial)

    def __str__(self) -> str:
        totals = [*self.totals.items(), ("all", sum(self.totals.values()))]
        text = _table(["class", "count"], totals)
        if self.zones is None:
            return text
        partly = bool((self.covered < _WHOLE * self.hectares).any())
        header = ["zone", "class", "count", "area_ha", *["covered_ha"] * partly, "per_ha"]
        length = len(self.totals) * (len(self.zones.names) + bool(self.outside.any()))
        shown = zip(range(_PRINTED_ROWS), self.rows(), strict=False)
        lines = [_table(header, [[row[name] for name in header] for _, row in shown])]
        if length > _PRINTED_ROWS:
            lines.append(f"... and {length - _PRINTED_ROWS:,} more rows, which --out writes.")
        outside = int(self.outside.sum())
        inside = sum(self.totals.values()) - outside
        lines += ["", text, "", f"In a zone: {inside}. In no zone: {outside}."]
        if self.in_zones.sum() > inside:
            lines.append("Some zones overlap. An object in several of them counts in each.")
        if partly:
            lines.append("Some zones were not predicted whole. Densities are over covered_ha.")
        elif np.isnan(self.covered).all():
            lines.append(
                "This map does not say what area was predicted, so densities are over whole "
                "zones. Clip any zone that reaches beyond the imagery."
            )
        return "\n".join(lines)

    def _by_zone(
        self, zones: Zones
    ) -> tuple[dict[str, list[Any]], NDArray[np.int64], dict[str, Floats], Floats]:
        """Return attributes, counts, areas and the hectares that the densities are over.

        Each has a last row for the objects in no zone, if there are any.
        """
        columns: dict[str, list[Any]] = {"zone": list(zones.names)}
        taken = {
            *_RESERVED,
            *(f"{a}_{b}".lower() for a in ("count", "per_ha") for b in self.totals),
        }
        for name, column in zones.attributes.items():
            if name.lower() != "zone" or column != zones.names:
                columns[_unused(name, taken)] = list(column)
        table, whole, covered = self.in_zones, self.hectares, self.covered
        if self.outside.any():
            for name, column in columns.items():
                column.append(NO_ZONE if name == "zone" else None)
            table = np.vstack([table, self.outside])
            whole, covered = np.append(whole, np.nan), np.append(covered, np.nan)
        basis = np.where(np.isnan(covered), whole, covered)
        areas = {"area_ha": np.where(whole > 0, whole, np.nan), "covered_ha": covered}
        return columns, table, areas, np.where(basis > 0, basis, np.nan)

    def _write_csv(self, path: Path) -> None:
        columns = self.zones.attributes.values() if self.zones else []
        texts = [*self.totals, *(value for column in columns for value in column)]
        with spreadsheets.writing_rows(path, list(next(self.rows())), texts) as write:
            write(row.values() for row in self.rows())

    def _write_layer(self, path: Path) -> None:
        if self.zones is None:
            names, totals = np.array(list(self.totals), object), np.array([*self.totals.values()])
            maps.write_layer(path, "counts", None, None, {"class": names, "count": totals})
            return
        attributes, table, areas, hectares = self._by_zone(self.zones)
        columns = {name: _typed(column) for name, column in attributes.items()}
        columns |= areas | {"count": table.sum(1), "per_ha": table.sum(1) / hectares}
        for name, counts in zip(self.totals, table.T, strict=True):
            columns |= {f"count_{name}": counts, f"per_ha_{name}": counts / hectares}
        if len(columns) > _MAX_COLUMNS:
            raise AerodetError(f"A layer cannot have {len(columns):,} columns. Write a .csv file.")
        shapes = np.full(len(table), None)
        shapes[: len(self.in_zones)] = self.zones.shapes
        maps.write_layer(path, "counts", shapes, self.zones.crs, columns, kind="MultiPolygon")


@runtime_checkable
class Savable(Protocol):
    """Detections that can be written to a file, as a `Prediction` can."""

    def save(self, path: AnyPath) -> Path: ...


def count(
    detections: AnyPath | Savable,
    zones: AnyPath | None = None,
    *,
    layer: str | None = None,
    min_score: float | None = None,
) -> Counts:
    """Count a file of detections or a `Prediction` by class, and by zone if it can go on a map.

    `layer` chooses among the layers of `zones`. Without `min_score`, all of a map or a prediction
    is counted, and of a pixel format what reaches the thresholds of its model, or 0.3.
    """
    if not isinstance(zones, str | PathLike | None):
        raise AerodetError(f"Zones are given as a file of polygons, not as {type(zones).__name__}.")
    if isinstance(detections, Savable):
        with TemporaryDirectory() as folder:
            saved = detections.save(Path(folder, "prediction.gpkg" if zones else "prediction"))
            return count(saved, zones, layer=layer, min_score=min_score)
    if not isinstance(detections, str | PathLike):
        raise AerodetError(
            f"count takes a path or one Prediction, not {type(detections).__name__}."
        )
    path = located(Path(detections))
    if min_score is not None and not 0 <= min_score <= 1:
        raise AerodetError(f"The minimum confidence must be from 0 to 1, not {min_score}.")
    if layer is not None and zones is None:
        raise AerodetError("--layer chooses a layer of the zones, so it needs --zones.")
    on_map = path.suffix.lower() in maps.SUFFIXES
    if zones is not None and not on_map:
        raise AerodetError(
            f"{path}: is in pixels, so it cannot be laid over zones. Predict to a map, such as "
            "--out found.gpkg."
        )
    layers, footprint = read_objects(path) if on_map else ([], None)
    crs = layers[0].crs if layers else CRS()
    polygons = None if zones is None else Zones(Path(zones), layer, crs)
    names, scores, thresholds = (
        _from_layers(layers, min_score) if on_map else _read_pixels(path, min_score)
    )
    number = {name: n for n, name in enumerate(sorted(thresholds) or ["object"])}
    codes = np.fromiter(map(number.get, names), np.intp, len(names))
    counted = scores >= np.array([thresholds.get(name, 0) for name in number])[codes]
    codes = codes[counted]
    if not counted.all():
        logger.info(
            "Counting the %d of %d detections with a confidence of at least %s (--min-score).",
            *(len(codes), len(counted), describe_thresholds(thresholds)),
        )
    members = polygons.members(_centres(layers, polygons)[counted]) if polygons else []
    outside = np.ones(len(codes), bool)
    for rows in members:
        outside[rows] = False
    totals, elsewhere, *in_zones = (
        np.bincount(part, minlength=len(number))
        for part in (codes, *(codes[rows] for rows in (outside, *members)))
    )
    hectares = polygons.hectares() if polygons else np.empty(0)
    covered = polygons.hectares(footprint) if polygons and footprint else hectares * np.nan
    if polygons and outside.all() and not np.nansum(covered):
        _report_no_overlap(
            path, layers, footprint if np.isfinite(covered).any() else None, polygons
        )
    return Counts(
        dict(zip(number, totals.tolist(), strict=True)),
        polygons,
        np.array(in_zones, np.int64).reshape(-1, len(number)),
        elsewhere,
        hectares,
        covered,
        tuple(Path(file).absolute() for file in (path, zones) if file is not None),
    )


def check_table(path: Path, inputs: Iterable[AnyPath | None], *, overwrite: bool = False) -> None:
    """Refuse, before any work is done, what `Counts.save` would refuse."""
    if path.suffix.lower() not in (".csv", ".gpkg"):
        raise AerodetError(f"{path}: counts are written as a .csv or a .gpkg file.")
    if path.suffix.lower() == ".gpkg":
        features.check_gdal_path(path)
    check_output(path, inputs, overwrite=overwrite, kind="counts")


def _report_no_overlap(
    path: Path, layers: list[MapLayer], footprint: shapely.Geometry | None, zones: Zones
) -> None:
    """Say where a map and zones that share no object lie. With a footprint, this is an error."""

    def location(shapes: Any, crs: CRS) -> str:
        (middle,) = features.projected(shapely.point_on_surface(shapes[:1]), crs, maps.LONLAT)
        if not (middle and crs):
            return "no known location"
        return f"latitude {middle.y:.4f}, longitude {middle.x:.4f}"

    if footprint or (layers and len(layers[0].shapes)):
        of_map = (
            location([footprint], maps.LONLAT)
            if footprint
            else location(layers[0].shapes, layers[0].crs)
        )
        text = (
            f"{path} lies at {of_map}, and the zones at "
            f"{location(zones.shapes[~shapely.is_empty(zones.shapes)], zones.crs)}. Check that "
            "they are for this site, and that their coordinate system is right."
        )
        if footprint:
            raise AerodetError(f"No zone touches the area that was predicted. {text}")
        logger.warning("No object lies in any zone. %s", text)


def _from_layers(layers: list[MapLayer], min_score: float | None) -> _Detections:
    names = [name for layer in layers for name in layer.classes]
    scores = np.concatenate([[], *(layer.scores for layer in layers)])
    return names, scores, dict.fromkeys(names, -np.inf if min_score is None else min_score)


def _read_pixels(path: Path, min_score: float | None) -> _Detections:
    detections = read_detections(path, ids_as_names=True)
    if any(map(PATCH_NAME.fullmatch, detections.images)):
        raise AerodetError(
            f"{path}: holds detections on patches, which repeat the objects where they overlap. "
            "Join them with `aerodet merge` first."
        )
    parts = detections.images.values()
    names = [name for part in parts for name in part.classes.tolist()]
    spelling = class_spelling(path, Counter([*names, *detections.classes]))
    scores = np.concatenate([[], *(part.scores for part in parts)])
    thresholds = {
        spelling[name]: value for name, value in detections.minimum_scores(min_score).items()
    }
    return [spelling[name] for name in names], scores, thresholds


def _centres(layers: list[MapLayer], zones: Zones) -> Floats:
    """Return each object's centre in the zones' coordinates, not finite if it has none there."""
    parts = (
        features.projected(shapely.centroid(a.shapes), a.crs, zones.crs or a.crs) for a in layers
    )
    return shapely.bounds(np.concatenate([np.empty(0, object), *parts]))[:, :2]


def _unused(name: str, taken: set[str]) -> str:
    while name.lower() in taken:
        name = f"zone_{name}"
    taken.add(name.lower())
    return name


def _typed(column: list[Any]) -> NDArray[Any]:
    """Return an attribute as numbers if it holds only those, and otherwise as text."""
    missing = [value is None or value != value for value in column]
    present = [value for value, gap in zip(column, missing, strict=True) if not gap]
    if present and (kind := np.array(present).dtype).kind in "bif":
        filled = [0 if gap else value for value, gap in zip(column, missing, strict=True)]
        return np.ma.array(filled, kind, mask=missing)
    return np.array(
        [None if gap else str(v) for v, gap in zip(column, missing, strict=True)], object
    )


def _rounded(value: float) -> float | None:
    return float(f"{value:.7g}") if value == value else None


def _table(header: list[str], rows: list[Any]) -> str:
    """Names stay as they are, even those that look like numbers."""
    cells = [
        [f"{value:.6g}" if isinstance(value, float) else value for value in row] for row in rows
    ]
    sides = ["left" if name in ("zone", "class") else "right" for name in header]
    return tabulate(cells, header, disable_numparse=True, colalign=sides)
