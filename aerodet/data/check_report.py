"""What `aerodet check` found, as text and as JSON."""

import json
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from aerodet.formats.problems import Problem
from aerodet.formats.records import Split
from aerodet.geometry.boxes import Floats, corners_to_boxes
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import areas
from aerodet.outputs import write_output

_SIZE_BANDS = {"under 8": 0, "8 to 16": 8, "16 to 32": 16, "32 to 96": 32, "96 and over": 96}
# Boxes fitted per pass, which bounds the temporary memory.
_CHUNK = 1 << 14


@dataclass(frozen=True)
class Tiling:
    """How a model tiles a scene. The defaults are those of `igoformer`."""

    size: int = 1024
    overlap: int = 200
    queries: int = 500


@dataclass(frozen=True)
class Findings:
    """A data set's readable part and its problems.

    `fullest` is the most objects in one tile, and its image. `plan` is the training plan, if there
    is one.
    """

    splits: dict[str, Split]
    tiling: Tiling
    fullest: tuple[int, str]
    problems: list[Problem]
    plan: Any = None

    def messages(self, level: str) -> list[str]:
        return [problem.message for problem in self.problems if problem.level == level]

    @cached_property
    def summary(self) -> dict[str, Any]:
        """All the findings as JSON values. An object's size is the square root of its area."""
        images = [image for split in self.splits.values() for image in split.images]
        objects = Objects.concatenate(image.objects for image in images)
        classes = next((split.classes for split in self.splits.values()), ())
        sizes = np.sqrt(areas(objects.corners))
        sizes_of = defaultdict(list)
        for name, size in zip(objects.classes.tolist(), sizes.tolist(), strict=True):
            sizes_of[name].append(size)
        bands = np.histogram(sizes, [*_SIZE_BANDS.values(), np.inf])[0].tolist()
        parts = np.split(objects.corners, range(_CHUNK, len(objects), _CHUNK))
        lengths = np.concatenate([corners_to_boxes(part)[:, 2] for part in parts])
        return {
            **_counts(Split(images, classes)),
            "splits": {name: _counts(split) for name, split in self.splits.items()},
            "difficult": int((objects.difficult > 0).sum()),
            "median_size": _median(sizes),
            "median_size_per_class": {name: _median(sizes_of[name]) for name in classes},
            "size_bands": dict(zip(_SIZE_BANDS, bands, strict=True)),
            "tiling": asdict(self.tiling),
            "fullest_tile": {"objects": self.fullest[0], "image": self.fullest[1]},
            "longer_than_overlap": int((lengths > self.tiling.overlap).sum()),
            "images_without_labels": [str(image.path) for image in images if not image.origin],
            "plan": self.plan and self.plan.to_json(),
            "errors": self.messages("error"),
            "warnings": self.messages("warning"),
        }

    def save(self, path: Path, *, overwrite: bool = False) -> None:
        text = json.dumps(self.summary, indent=2, ensure_ascii=False) + "\n"
        write_output(path, text, overwrite=overwrite, kind="check")

    def __str__(self) -> str:
        summary, tiling = self.summary, self.tiling
        splits = summary["splits"].values()
        rows = [
            [name, *(split["classes"][name] for split in splits), "-" if size is None else size]
            for name, size in summary["median_size_per_class"].items()
        ]
        rows.append(["(objects)", *(s["objects"] for s in splits), summary["median_size"] or "-"])
        rows.append(["(images)", *(s["images"] for s in splits), ""])
        titles = ["class", *self.splits, "median size"]
        align = ["left"] + ["right"] * (len(titles) - 1)
        bands = "; ".join(f"{band}: {count}" for band, count in summary["size_bands"].items())
        lines = [
            tabulate(rows, titles, colalign=align, disable_numparse=True),
            "",
            f"Objects by size in pixels, {bands}.",
            f"Fullest {tiling.size} px tile: {self.fullest[0]} objects, "
            f"for {tiling.queries} queries.",
            f"Longer than the {tiling.overlap} px overlap, so a tile may show only a piece: "
            f"{summary['longer_than_overlap']} objects.",
            f"Images without a label file: {len(summary['images_without_labels'])}.",
            "",
            *([str(self.plan), ""] if self.plan else []),
            *(f"Warning: {message}" for message in summary["warnings"]),
            *(f"Error: {message}" for message in summary["errors"]),
            f"Errors: {len(summary['errors'])}. Warnings: {len(summary['warnings'])}.",
        ]
        return "\n".join(lines)


def _counts(split: Split) -> dict[str, Any]:
    counts = Counter(name for image in split.images for name in image.objects.classes.tolist())
    classes = {name: counts[name] for name in split.classes}
    return {"images": len(split.images), "objects": counts.total(), "classes": classes}


def _median(sizes: Floats | list[float]) -> float | None:
    return round(float(np.median(sizes)), 1) if len(sizes) else None
