"""A model's inference settings: how it reads a raster, and how its detections are postprocessed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import reduce
from typing import Any, Self

from aerodet.config_values import choice, flatten, fraction, merge_overrides, positive
from aerodet.errors import AerodetError
from aerodet.formats.detection_set import DEFAULT_THRESHOLD as DEFAULT_THRESHOLD
from aerodet.scenes.bands import check_bands
from aerodet.scenes.merge import STRATEGIES
from aerodet.scenes.tiles import check_tiling, query_count

# These describe one machine or one run, so no file stores them.
_LOCAL_KEYS = "TEST.BATCH", "DATALOADER.NUM_WORKERS", "TEST.PROTOCOL"


def _key(name: str, default: Any) -> Any:
    return field(default=default, metadata={"key": name})


@dataclass(frozen=True)
class Settings:
    """Everything that inference reads from a config. `aerodet.config` explains each key.

    Model files and ONNX files both store the values under these keys.
    """

    bands: tuple[int, ...] = _key("INPUT.BANDS", ())
    value_range: tuple[float, ...] = _key("INPUT.VALUE_RANGE", ())
    resolution: tuple[float, ...] = _key("INPUT.RESOLUTION", ())
    scale: float = _key("INPUT.SCALE", 1.0)
    test_scales: tuple[float, ...] = _key("TEST.SCALES", (1.0,))
    tta: bool = _key("TEST.AUG.ENABLED", False)
    tta_flip: bool = _key("TEST.AUG.FLIP", True)

    tile: int = _key("TILES.SIZE", 1024)
    overlap: int = _key("TILES.OVERLAP", 200)
    max_tile: int = _key("TEST.MAX_TILE", 0)
    query_tile: int = _key("TEST.QUERY_TILE", 0)
    subdivide: bool = _key("TILES.SUBDIVIDE", True)
    merge: str = _key("TILES.MERGE", "seams")
    nms_iou: float = _key("TILES.NMS_IOU", 0.1)

    oriented: bool = _key("MODEL.ORIENTED", True)
    heading: bool = _key("MODEL.HEADING", False)
    upright_boxes: bool = _key("TEST.UPRIGHT_BOXES", False)
    queries: int = _key("MODEL.NUM_QUERIES", 500)
    max_detections: int = _key("TEST.DETECTIONS_PER_IMAGE", 500)
    best_class_only: bool = _key("TEST.BEST_CLASS_ONLY", True)
    duplicate_iou: float = _key("TEST.DUPLICATE_IOU", 0.7)
    min_score: float = _key("TEST.MIN_SCORE", 0.01)
    thresholds: tuple[float, ...] = _key("TEST.THRESHOLDS", ())
    count_error: tuple[float, ...] = _key("TEST.COUNT_ERROR", ())
    threshold_range: tuple[float, ...] = _key("TEST.THRESHOLD_RANGE", (1.0, 1.0))

    held_out_from: str = _key("TEST.HELD_OUT_FROM", "")
    provenance: str = _key("TEST.PROVENANCE", "")

    batch: int = _key("TEST.BATCH", 0)
    workers: int = _key("DATALOADER.NUM_WORKERS", 0)
    protocol: str = _key("TEST.PROTOCOL", "")

    def __post_init__(self) -> None:
        check_tiling(self.tile, self.overlap)
        choice("TILES.MERGE", self.merge, STRATEGIES)
        positive("INPUT.SCALE", self.scale)
        positive("TEST.DETECTIONS_PER_IMAGE", self.max_detections)
        positive("TEST.BATCH", self.batch or 1)
        positive("TEST.MAX_TILE", self.max_tile or 1)
        positive("TEST.QUERY_TILE", self.query_tile or 1)
        for scale in self.test_scales:
            positive("Each of TEST.SCALES", scale)
        for resolution in self.resolution:
            positive("INPUT.RESOLUTION", resolution)
        for threshold in self.thresholds:
            fraction("Each of TEST.THRESHOLDS", threshold)
        check_bands(self.bands, self.value_range)
        if (ends := self.count_error) and (len(ends) != 2 or ends[0] > ends[1]):
            raise AerodetError(f"TEST.COUNT_ERROR must be a low and a high value, not {ends}.")
        if len(ends := self.threshold_range) != 2 or not 0 < ends[0] <= 1 <= ends[1]:
            raise AerodetError(f"TEST.THRESHOLD_RANGE must be two factors around 1, not {ends}.")

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Read a `CfgNode`, or a mapping of dotted keys. Missing keys keep their defaults."""
        values = dict(flatten(config))
        given = {f.name: values.get(f.metadata["key"], f.default) for f in fields(cls)}
        typed: dict[str, Any] = {k: tuple(v) if type(v) is list else v for k, v in given.items()}
        return cls(**typed)

    def stored(self) -> dict[str, Any]:
        """Return what a file stores, by config key, as JSON gives it back."""
        values = {f.metadata["key"]: getattr(self, f.name) for f in fields(self)}
        kept = {key: value for key, value in values.items() if key not in _LOCAL_KEYS}
        return {key: list(value) if type(value) is tuple else value for key, value in kept.items()}

    def with_overrides(self, overrides: Sequence[Any]) -> Self:
        """Return a copy with `KEY, VALUE, ...` pairs applied, as typed or as Python values."""
        config: dict[str, Any] = {}
        for setting in fields(self):
            *sections, name = setting.metadata["key"].split(".")
            node = reduce(lambda parent, section: parent.setdefault(section, {}), sections, config)
            node[name] = getattr(self, setting.name)
        merge_overrides(config, overrides)
        return self.from_config(config)

    @property
    def upright(self) -> bool:
        """Whether the detections are horizontal boxes, whatever boxes the network gives."""
        return self.upright_boxes or not self.oriented

    @property
    def raster_options(self) -> dict[str, Any]:
        """The arguments of `Raster` with which the model's images are read."""
        return {"bands": self.bands, "value_range": self.value_range or None}

    def capacity(self, height: int, width: int) -> int:
        """Return the most detections that one inference on a tile can give."""
        return min(query_count(self.queries, self.query_tile, height * width), self.max_detections)
