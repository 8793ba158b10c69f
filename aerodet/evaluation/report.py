"""A score as a table, as JSON and as Detectron2's metrics."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from tabulate import tabulate

from aerodet.evaluation.protocols import Protocol
from aerodet.files import write_text


@dataclass(frozen=True)
class ClassScore:
    """One class's result. APs are fractions, and None where the protocol leaves the class out.

    `ap` is at the report's IoU. `angle_error` is the median over the hits at IoU 0.5, in degrees.
    """

    objects: int
    detections: int
    ap: float | None
    ap50: float | None
    ap75: float | None
    angle_error: float | None


@dataclass(frozen=True)
class Report:
    protocol: Protocol
    iou: float
    images: int
    classes: dict[str, ClassScore]

    def mean(self, figure: str) -> float | None:
        """Return the mean of a `ClassScore` field over the classes that have it."""
        values = [value for value in self._column(figure).values() if value is not None]
        return fmean(values) if values else None

    def to_json(self) -> dict[str, Any]:
        return {
            "protocol": self.protocol.name,
            "ap_rule": self.protocol.ap_rule,
            "iou": self.iou,
            "images": self.images,
            "mAP": self.mean("ap"),
            "AP50": self.mean("ap50"),
            "AP75": self.mean("ap75"),
            "per_class": self._column("ap"),
            "per_class_AP50": self._column("ap50"),
            "per_class_AP75": self._column("ap75"),
            "per_class_angle_error": self._column("angle_error"),
            "per_class_objects": self._column("objects"),
        }

    def save(self, path: Path) -> None:
        write_text(path, json.dumps(self.to_json(), indent=2, ensure_ascii=False) + "\n")

    def metrics(self) -> dict[str, float]:
        """Return flat floats as Detectron2's hooks log them, with AP in percent."""
        flat = {}
        for figure, (title, scale) in self._figures().items():
            named = {f"{title}-{name}": value for name, value in self._column(figure).items()}
            for key, value in {title: self.mean(figure), **named}.items():
                if value is not None:
                    flat[key] = value * scale
        return flat

    def __str__(self) -> str:
        figures = self._figures()

        def cells(values: list[float | None]) -> list[str]:
            scaled = zip(values, figures.values(), strict=True)
            return ["-" if v is None else f"{v * scale:.1f}" for v, (_, scale) in scaled]

        rows = [
            [name, row.objects, row.detections, *cells([getattr(row, f) for f in figures])]
            for name, row in self.classes.items()
        ]
        rows.append(["mean", "", "", *cells([self.mean(figure) for figure in figures])])
        titles = ["class", "objects", "detections", *(title for title, _ in figures.values())]
        align = ["left"] + ["right"] * (len(titles) - 1)
        return (
            f"Protocol {self.protocol.name} (AP: {self.protocol.ap_rule}; no cap on detections), "
            f"{self.images} images\n{tabulate(rows, titles, colalign=align, disable_numparse=True)}"
        )

    def _column(self, figure: str) -> dict[str, Any]:
        return {name: getattr(row, figure) for name, row in self.classes.items()}

    def _figures(self) -> dict[str, tuple[str, int]]:
        """The fields to show, each with its title and the factor that gives its usual unit."""
        chosen = {} if self.iou in (0.5, 0.75) else {"ap": (f"AP{100 * self.iou:g}", 100)}
        return chosen | {
            "ap50": ("AP50", 100),
            "ap75": ("AP75", 100),
            "angle_error": ("angle_error", 1),
        }
