"""Training settings that suit a data set, with the reason for each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from aerodet.planning.measurements import Measurements
from aerodet.planning.validation import MIN_LABELS


class Model(NamedTuple):
    """A model's limits for the plan, and the time of its training step.

    `tile`, `queries` and `batch` are those of its config. `seconds` is the time of a step: fixed,
    per million pixels and per thousand queries, on the `machine`.
    """

    tile: int
    min_tile: int
    queries: int
    batch: int
    seconds: tuple[float, float, float]
    machine: str = "2 CPU cores with bf16, or about 4 times as long without"


MODELS = {
    "igoformer-tiny": Model(160, 160, 24, 4, (0.02, 0.15, 0.1)),
    "igoformer-nano": Model(640, 256, 100, 4, (0.05, 0.15, 0.1)),
    "igoformer-small": Model(640, 256, 100, 4, (0.13, 0.55, 0.4)),
    "qodetr-small": Model(512, 256, 100, 4, (0.1, 0.6, 0.05)),
    "igoformer-plus": Model(1024, 384, 500, 8, (0.07, 0.004, 0), "an H100"),
    "qodetr-plus": Model(800, 384, 900, 8, (0.07, 0.015, 0), "an H100"),
}

# Objects are learnt fastest at about this size. Shrinking stops where the smaller ones reach the
# second size, and images are enlarged if those are under the third.
_BEST_SIZE, _SMALL_SIZE, _TINY_SIZE = 32, 16, 8
_SCALES = (1 / 32, 1 / 16, 0.1, 0.125, 0.16, 0.2, 0.25, 0.33, 0.4, 0.5, 0.6, 0.75, 1, 1.5, 2, 3, 4)
_FEW_LABELS, _EPOCHS = 1000, 12
_MIN_STEPS, _STEPS_PER_ROOT_LABEL = 500, 85
_MIN_TILE, _MIN_QUERIES, _ZOOM = 128, 40, (0.75, 1.33)
# Horizontal boxes of long objects are square only at some angles, so many of them exceed this.
_ROUND_ASPECT = 1.6
_LARGER_TILE_MODELS = "igoformer-nano", "igoformer-small"
# Their tiles' sides may grow by this factor, within the default TEST.DETECTIONS_PER_IMAGE.
_MAX_GROWTH, _MAX_QUERIES = 2, 500
_UNPLANNED = {
    "INPUT.TURNS": "none",
    "INPUT.FLIPS": ("horizontal", "vertical", "diagonal"),
    "INPUT.WARP": False,
    "INPUT.SCALE_RANGE": (1.0, 1.0),
    "INPUT.COLOR_JITTER": 0.0,
    "SOLVER.BASE_LR": 0.001,
}
# Scoring may take this share of the time, and a tile is scored in a third of its training time.
_SCORING_SHARE, _MAX_SCORINGS = 0.1, 5


class Choice(NamedTuple):
    topic: str
    value: str
    reason: str


@dataclass(frozen=True)
class Plan:
    """Config keys, and the reasons for them. `scoring` is the time of all scoring, in steps."""

    model: str
    settings: dict[str, Any]
    choices: list[Choice]
    steps: int
    scoring: float
    step_seconds: float
    machine: str

    @property
    def minutes(self) -> float:
        return (self.steps + self.scoring) * self.step_seconds / 60

    def timed(self, step_seconds: float) -> "Plan":
        """Return the plan of a run whose length comes from a time limit and a measured step."""
        reason = "as many as fit in --minutes"
        choices = [c._replace(reason=reason) if c.topic == "steps" else c for c in self.choices]
        return replace(self, choices=choices, step_seconds=step_seconds, machine="this machine")

    def to_json(self) -> dict[str, Any]:
        return {"model": self.model, "settings": self.settings, "minutes": round(self.minutes, 1)}

    def __str__(self) -> str:
        time = f"{self.minutes:.0f} min" if self.minutes < 120 else f"{self.minutes / 60:.0f} h"
        time = "under 1 min" if self.minutes < 1 else f"about {time}"
        rows = [*self.choices, ("time", time, f"on {self.machine}")]
        table = tabulate(rows, tablefmt="plain", disable_numparse=True)
        return f"Plan for {self.model}:\n  " + table.replace("\n", "\n  ")


def default_model(labels: Measurements, device: str, planned: bool = True) -> str:
    """Return the name of the model for the labels and a device.

    QO-DETR is for horizontal labels, but from few of them the small IGOFormer learns more.
    """
    few = planned and device == "cpu" and MIN_LABELS <= len(labels.boxes) < _FEW_LABELS
    family = "igoformer" if labels.oriented or few else "qodetr"
    return family + ("-small" if device == "cpu" else "-plus")


def make_plan(
    model: str,
    train: Measurements,
    val: Measurements | None,
    given: Mapping[str, Any],
    inherited: Mapping[str, Any] | None = None,
) -> Plan:
    """Plan a run of one of `MODELS`.

    The config keys in `given` are the user's, and stay. Those in `inherited` are of the weights
    that training starts from, and stay unless they are given.
    """
    return _Planner(model, train, val, given, dict(inherited or {})).plan()


class _Planner:
    def __init__(
        self,
        name: str,
        train: Measurements,
        val: Measurements | None,
        given: Mapping[str, Any],
        inherited: dict[str, Any],
    ) -> None:
        self.name, self.model, self.data, self.val = name, MODELS[name], train, val
        self.given, self.inherited = given, inherited
        self.batch = given.get("SOLVER.IMS_PER_BATCH", self.model.batch)
        self.settings: dict[str, Any] = {}
        self.choices: list[Choice] = []

    def plan(self) -> Plan:
        scale, labels = self._scale(), len(self.data.boxes)
        occupied = len(self.data.occupancy(self.model.tile / scale))
        # With little data, many small and varied samples train better than a few large ones.
        scarce = labels < _FEW_LABELS or _EPOCHS * occupied < _MIN_STEPS * self.model.batch
        tile, overlap = self._tiling(scale, scarce)
        queries = self._queries(tile / scale, scarce)
        self._prediction_tiles(tile, queries)
        self._augmentation(scarce)
        if self.name == "igoformer-nano":  # which has no QO-DETR version for horizontal labels
            self._choose("TEST.UPRIGHT_BOXES", not self.data.oriented)
        pixels = tile**2 if scarce else np.minimum(self.data.extents * scale, tile).prod(1).mean()
        queries += self.settings.get("MODEL.IGOFORMER.NOISY_QUERIES", 100)
        work = 1, self.batch * pixels / 1e6, self.batch * queries / 1e3
        seconds, machine = float(np.dot(self.model.seconds, work)), self.model.machine

        min_steps = _min_steps(labels, seconds) if scarce else 0
        steps = self._steps(tile / scale, overlap / scale, min_steps)
        scoring = self._scoring(steps, tile / scale, overlap / scale)
        return Plan(self.name, self.settings, self.choices, steps, scoring, seconds, machine)

    def _choose(
        self, key: str, value: Any, topic: str = "", reason: str = "", unit: str = ""
    ) -> Any:
        """Set a key unless the user has, and return the value that holds."""
        if key in self.given:
            value, reason = self.given[key], f"set by {key}"
        else:
            if key in self.inherited:
                value, reason = self.inherited[key], "as in --weights"
            self.settings[key] = value
        if topic:
            text = f"{value:.3g}" if isinstance(value, float) else str(value)
            self.choices.append(Choice(topic, text + unit, reason))
        return value

    def _scale(self) -> float:
        small, median = np.percentile(self.data.sizes, [10, 50])
        shrunk = min(1, max(_BEST_SIZE / median, _SMALL_SIZE / small))
        wanted = (
            _TINY_SIZE * 1.25 / small if small < _TINY_SIZE and median < _SMALL_SIZE else shrunk
        )
        scale = float(min(_SCALES, key=lambda scale: abs(math.log(scale / wanted))))
        reason = f"the median object is {median:.0f} px, and a tenth are under {small:.0f} px"
        if "TEST.SCALES" in self.given:
            scale, reason = 1.0, "TEST.SCALES is set"
        return self._choose("INPUT.SCALE", scale, "scale", reason)

    def _tiling(self, scale: float, scarce: bool) -> tuple[int, int]:
        length = np.percentile(self.data.boxes[:, 2], 95) * scale
        overlap = self.given.get("TILES.OVERLAP", _round_up(max(1.2 * length, 32), 16))
        tile, reason = self.model.tile, "the model's default"
        if scarce:
            extent = np.percentile(self.data.extents.max(1), 90) * scale
            wanted = min(max(2.5 * overlap, self.model.min_tile), max(extent, _MIN_TILE))
            tile = min(_round_up(wanted, 32), tile)
            reason = "with few labels, small tiles learn faster"
        tile = max(tile, 2 * self.given.get("TILES.OVERLAP", 0))
        if "TILES.SIZE" in self.given:
            self.inherited.pop("TILES.OVERLAP", None)
        tile = self._choose("TILES.SIZE", tile, "tile", reason, " px")
        reason = f"at this scale, 95% of the objects are under {length:.0f} px long"
        overlap = min(max(overlap, tile // 5 // 16 * 16), tile * 2 // 5)
        return tile, self._choose("TILES.OVERLAP", overlap, "overlap", reason, " px")

    def _queries(self, side: float, scarce: bool) -> int:
        crowding, default = self.data.crowding(side), self.model.queries
        min_queries = min(_MIN_QUERIES, default) if scarce and self.model.batch < 8 else default
        queries = min(max(_round_up(2 * crowding, 10), min_queries), max(default, 300))
        reason = f"objects per tile, outliers aside: up to {crowding}"
        if self.name.startswith("igoformer"):  # its weights suit any number
            self.inherited.pop("MODEL.NUM_QUERIES", None)
        queries = self._choose("MODEL.NUM_QUERIES", queries, "queries", reason)
        if scarce and self.name in ("igoformer-small", "igoformer-nano"):
            self._choose("MODEL.IGOFORMER.NOISY_QUERIES", min(max(30, crowding), 100))
        return queries

    def _prediction_tiles(self, tile: int, queries: int) -> None:
        """Larger tiles repeat less of a scene. A size that the user has set is not enlarged."""
        if self.name not in _LARGER_TILE_MODELS:
            return
        growth = min(_MAX_GROWTH, math.sqrt(_MAX_QUERIES / max(1, queries)))
        largest = 0 if "TILES.SIZE" in self.given else int(tile * growth) // 32 * 32
        largest = self._choose("TEST.MAX_TILE", largest if largest > tile else 0)
        self._choose("TEST.QUERY_TILE", tile if largest else 0)

    def _augmentation(self, scarce: bool) -> None:
        if self.inherited:  # undo an earlier plan
            for key, value in _UNPLANNED.items():
                self._choose(key, value)
        if not scarce:
            self.choices.append(Choice("augmentation", "mosaics, flips", "there are many labels"))
            return
        angles = np.radians(self.data.boxes[:, 4])
        # In an oblique view people stand upright and cars lie level, so rotation would mislead.
        # The second bound is four standard errors of the mean for random angles.
        aligned = np.cos(4 * angles).mean() > max(0.25, 4 / math.sqrt(2 * len(angles)))
        aspect = np.percentile(self.data.boxes[:, 2] / self.data.boxes[:, 3], 90)
        if not self.data.oriented and aspect < _ROUND_ASPECT:
            turns, reason = "round", "any angle: the boxes are nearly square, like round objects'"
        elif not self.name.startswith("igoformer") or not self.data.oriented:
            turns, reason = "quarter", "horizontal boxes stay tight only under 90° rotations"
        elif aligned and not self.data.georeferenced:
            turns, reason = "none", "most objects line up with the image, as in an oblique view"
        else:
            turns, reason = "any", "objects seen from above can point any way"
        turns = self._choose("INPUT.TURNS", turns, "rotation", reason)
        self._choose("INPUT.WARP", True)
        self._choose("SOLVER.BASE_LR", 0.0015)
        if turns == "none":
            self._choose("INPUT.FLIPS", ("horizontal",))
        low, high = self._choose("INPUT.SCALE_RANGE", _ZOOM)
        jitter = self._choose("INPUT.COLOR_JITTER", 0.2)
        reason = f"zoom {low:g} to {high:g}, colour jitter {jitter:g}: there are few labels"
        self.choices.append(Choice("augmentation", "strong", reason))

    def _steps(self, side: float, overlap: float, min_steps: float) -> int:
        tiles = self.data.tiles(side, overlap)
        if "SOLVER.EPOCHS" in self.given and not self.given.get("SOLVER.MAX_ITER"):
            steps = math.ceil(self.given["SOLVER.EPOCHS"] * tiles / self.batch)
            self.choices.append(Choice("steps", f"about {steps}", "set by the epochs"))
            return steps
        # Empty tiles count only in part, or a huge sparse raster would take hours.
        steps = _EPOCHS * min(tiles, 2 * len(self.data.occupancy(side))) / self.batch
        reason = f"{_EPOCHS} epochs"
        if steps < min_steps:
            steps, reason = min_steps, f"{len(self.data.boxes)} labels to train on"
        return self._choose("SOLVER.MAX_ITER", _round_up(steps, 10), "steps", reason)

    def _scoring(self, steps: int, side: float, overlap: float) -> float:
        if self.val is None:
            return 0
        each = self.val.tiles(side, overlap) / self.batch / 3
        count = int(np.clip(_SCORING_SHARE * steps / each, 1, _MAX_SCORINGS))
        count = min(count, max(1, steps // 20))
        self._choose("TEST.EVAL_PERIOD", math.ceil(steps / count) if count > 1 else 0)
        return count * each


def _min_steps(labels: int, step_seconds: float) -> float:
    """More labels need more steps, but up to 250 labels should take about 5 minutes at most."""
    seconds = 300 * math.sqrt(max(1, labels / 250))
    return max(_MIN_STEPS, min(_STEPS_PER_ROOT_LABEL * math.sqrt(labels), seconds / step_seconds))


def _round_up(value: float, step: int) -> int:
    return math.ceil(value / step) * step
