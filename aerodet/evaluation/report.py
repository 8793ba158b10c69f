"""A score as a table, as JSON and as Detectron2's metrics."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from tabulate import tabulate

from aerodet.evaluation.matching import Matcher
from aerodet.evaluation.protocols import Protocol
from aerodet.formats.patches import Patch
from aerodet.outputs import write_output

HEADING_TOLERANCE = 30
"""A heading within this many degrees of its label's counts as right."""


@dataclass(frozen=True)
class ClassScore:
    """One class's result. APs are fractions, and None where the protocol leaves the class out.

    `ap` is at the report's IoU. `angle_error` is the median over the hits at IoU 0.5, in degrees.
    `more` has the fractions that only some protocols give, such as `AP_small`, `AR100` and `oLRP`.
    For detections with a front, `heading_error` is the same median over the full circle, and
    `heading_accuracy` is the share of those hits within `HEADING_TOLERANCE`.
    """

    objects: int
    detections: int
    ap: float | None
    ap50: float | None
    ap75: float | None
    ap50_95: float | None
    angle_error: float | None
    more: dict[str, float | None]
    heading_error: float | None = None
    heading_accuracy: float | None = None

    def figure(self, name: str) -> float | None:
        """Return a field, or an entry of `more`."""
        return self.more[name] if name in self.more else getattr(self, name)


class Count(NamedTuple):
    """All labelled objects, and the detections that reach the model's confidence thresholds."""

    true: int
    found: int

    def __str__(self) -> str:
        error = f" ({self.found / self.true - 1:+.1%})" if self.true else ""
        return f"Count at the model's thresholds: {self.found} found, {self.true} labelled{error}"


@dataclass(frozen=True)
class Report:
    """A score, and what is needed to explain it.

    Attributes:
        iou: the threshold of mAP, or None for the mean over 0.50 to 0.95.
        matcher: the matching that the figures come from.
        files: for each image, in the matcher's order, the files known to show it or its patches.
    """

    protocol: Protocol
    iou: float | None
    images: int
    classes: dict[str, ClassScore]
    upright: bool
    matcher: Matcher = field(compare=False, repr=False)
    files: Mapping[str, Sequence[tuple[Path, Patch]]] = field(compare=False, repr=False)
    count: Count | None = None
    summary: str = ""

    def mean(self, figure: str) -> float | None:
        """Return the mean of a `ClassScore` figure over the classes that have it."""
        values = [value for value in self._column(figure).values() if value is not None]
        return fmean(values) if values else None

    @property
    def model_made(self) -> int:
        """The number of labels that a model made."""
        return int(self.matcher.truth.model_made.sum())

    def to_json(self) -> dict[str, Any]:
        return {
            "protocol": self.protocol.name,
            "ap_rule": self.protocol.ap_rule,
            "max_detections": self.protocol.cap,
            "boxes": "upright" if self.upright else "oriented",
            "iou": self.iou,
            "images": self.images,
            "mAP": self.mean("ap"),
            "AP50": self.mean("ap50"),
            "AP75": self.mean("ap75"),
            "AP50:95": self.mean("ap50_95"),
            **{figure: self.mean(figure) for figure in self._more},
            "per_class": self._column("ap"),
            "per_class_AP50": self._column("ap50"),
            "per_class_AP75": self._column("ap75"),
            "per_class_AP50:95": self._column("ap50_95"),
            **{f"per_class_{figure}": self._column(figure) for figure in self._more},
            **({} if self.upright else {"per_class_angle_error": self._column("angle_error")}),
            **{figure: self.mean(figure) for figure in self._heading_figures},
            **{f"per_class_{figure}": self._column(figure) for figure in self._heading_figures},
            "per_class_objects": self._column("objects"),
            **({"model_made_labels": self.model_made} if self.model_made else {}),
            **({"count": self.count._asdict()} if self.count else {}),
        }

    def save(self, path: Path, *, overwrite: bool = False) -> None:
        text = json.dumps(self.to_json(), indent=2, ensure_ascii=False) + "\n"
        write_output(path, text, overwrite=overwrite, kind="score")

    def metrics(self) -> dict[str, float]:
        """Return flat floats as Detectron2's hooks log them, with AP in percent."""
        flat = {}
        for figure, (title, scale) in self._figures().items():
            named = {f"{title}-{name}": value for name, value in self._column(figure).items()}
            for key, value in {title: self.mean(figure), **named}.items():
                if value is not None:
                    flat[key] = value * scale
        means = {figure: self.mean(figure) for figure in self._more}
        return flat | {figure: mean * 100 for figure, mean in means.items() if mean is not None}

    def with_files(self, files: Iterable[tuple[Path, Patch]]) -> "Report":
        """Return a copy that knows the image files, each with its position in a scored image."""
        known: dict[str, list[tuple[Path, Patch]]] = {image: [] for image in self.files}
        for path, patch in files:
            known[patch.scene].append((path, patch))
        return replace(self, files=known)

    def with_count(self, true: int, detected: int) -> "Report":
        return replace(self, count=Count(true, detected))

    def table(self) -> list[list[str]]:
        """Return the titles, a row for each class and the row of means."""
        figures = self._figures()

        def cells(values: list[float | None]) -> list[str]:
            scaled = zip(values, figures.values(), strict=True)
            return [cell(value, scale) for value, (_, scale) in scaled]

        rows = [
            [name, str(row.objects), str(row.detections), *cells([row.figure(f) for f in figures])]
            for name, row in self.classes.items()
        ]
        rows.append(["mean", "", "", *cells([self.mean(figure) for figure in figures])])
        titles = ["class", "objects", "detections", *(title for title, _ in figures.values())]
        return [titles, *rows]

    def __str__(self) -> str:
        titles, *rows = self.table()
        align = ["left"] + ["right"] * (len(titles) - 1)
        table = tabulate(rows, titles, colalign=align, disable_numparse=True)
        return "\n".join([self.title(), table, *self.footnotes(), self.summary]).rstrip()

    @property
    def iou_name(self) -> str:
        return "0.50:0.95" if self.iou is None else f"{self.iou:g}"

    @property
    def _more(self) -> list[str]:
        return next((list(row.more) for row in self.classes.values()), [])

    @property
    def _heading_figures(self) -> dict[str, tuple[str, int]]:
        scales = {"heading_error": 1, "heading_accuracy": 100}
        return {f: (f, scale) for f, scale in scales.items() if self.mean(f) is not None}

    def title(self) -> str:
        rules = self.protocol
        cap = f"at most {rules.cap} detections per image and class" if rules.cap else ""
        task = f", Task {2 if self.upright else 1}" if rules.dota_server else ""
        return (
            f"Protocol {rules.name}{task} (AP: {rules.ap_rule}; {cap or 'no cap on detections'}), "
            f"{'horizontal' if self.upright else 'oriented'} boxes, {self.images} images"
        )

    def footnotes(self) -> list[str]:
        """The class means that the table has no column for, and the count."""
        kinds = {
            "AP_": f"AP by size at IoU {self.iou_name}",
            "AR": f"Recall at IoU {self.iou_name}",
            "oLRP_": "oLRP parts",
        }
        lines = []
        for prefix, title in kinds.items():
            figures = [figure for figure in self._more if figure.startswith(prefix)]
            cells = [f"{f.split('_', 1)[-1]} {cell(self.mean(f))}" for f in figures]
            lines += [f"{title}: {', '.join(cells)}"] if cells else []
        if self._heading_figures:
            lines.append(
                "Of the hits, heading_error is the median in degrees, and heading_accuracy the "
                f"percentage within {HEADING_TOLERANCE} degrees."
            )
        if self.model_made:
            lines.append(
                f"A model drew {self.model_made} of these {len(self.matcher.truth)} labels. On "
                "those, the figures show agreement with that model, not accuracy."
            )
        return [*lines, str(self.count)] if self.count else lines

    def _column(self, figure: str) -> dict[str, Any]:
        return {name: row.figure(figure) for name, row in self.classes.items()}

    def _figures(self) -> dict[str, tuple[str, int]]:
        """The figures to show, each with its title and the factor that gives its usual unit."""
        shown = {"ap50": ("AP50", 100), "ap75": ("AP75", 100), "ap50_95": ("AP50:95", 100)}
        if self.iou and self.iou not in (0.5, 0.75):
            shown = {"ap": (f"AP{100 * self.iou:g}", 100)} | shown
        if self.protocol.olrp:
            shown["oLRP"] = ("oLRP", 100)
        if not self.upright:
            shown["angle_error"] = ("angle_error", 1)
        return shown | self._heading_figures


def cell(value: float | None, scale: int = 100) -> str:
    return "-" if value is None else f"{value * scale:.1f}"
