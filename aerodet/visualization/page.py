"""A score as one self-contained HTML page. Its text and layout are in report.html.jinja."""

import base64
import io
from decimal import ROUND_FLOOR, Decimal
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from aerodet.evaluation.diagnosis import Curve, Diagnosis, Mistake
from aerodet.evaluation.report import Report, cell
from aerodet.outputs import write_output
from aerodet.scenes.raster import Pixels
from aerodet.visualization.crops import draw_mistake
from aerodet.visualization.curves import precision_recall_plot, threshold_plot
from aerodet.visualization.drawing import Colour
from aerodet.visualization.scenes import FALSE_POSITIVE, MISS

_CROPS = 12

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("aerodet.visualization", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.filters["percent"] = cell
_TEMPLATES.globals |= {
    "inf": inf,
    "precision_recall_plot": precision_recall_plot,
    "threshold_plot": threshold_plot,
}


class _Crop(NamedTuple):
    """A mistake's close-up. `jpeg` is in base64, or None if the image cannot be read."""

    name: str
    reason: str
    location: str
    jpeg: str | None


def write_report(
    report: Report,
    folder: Path,
    title: str = "Score",
    *,
    overwrite: bool = False,
    **raster_options: Any,
) -> Path:
    """Write `folder/report.html` and return that path. `raster_options` go to `Raster`."""
    diagnosis, files = Diagnosis(report), report.files.values()
    curves = [*diagnosis.curves.items(), ("all classes", diagnosis.overall)]
    present = np.array([any(path.is_file() for path, _ in parts) for parts in files])
    misses = diagnosis.worst_misses(present, _CROPS) if present.any() else []
    false_positives = diagnosis.worst_false_positives(present, _CROPS) if present.any() else []
    page = _TEMPLATES.get_template("report.html.jinja").render(
        title=title,
        report=report,
        diagnosis=diagnosis,
        thresholds=[[name, *_best(curve)] for name, curve in curves],
        present=present,
        misses=[_crop(diagnosis, mistake, MISS, raster_options) for mistake in misses],
        false_positives=[
            _crop(diagnosis, mistake, FALSE_POSITIVE, raster_options) for mistake in false_positives
        ],
    )
    write_output(path := folder / "report.html", page, overwrite=overwrite)
    return path


def _best(curve: Curve) -> list[str]:
    """The threshold is rounded down, with enough digits to keep exactly the same detections."""
    if (best := curve.best) is None:
        return ["-"] * 4
    exact, below = Decimal(str(curve.scores[best])), curve.scores[best + 1 :].max(initial=-inf)
    rounded = (exact.quantize(Decimal(10) ** -digits, ROUND_FLOOR) for digits in range(2, 12))
    threshold = next((value for value in rounded if float(value) > below), exact)
    figures = (cell(values[best]) for values in (curve.precision, curve.recall, curve.f1))
    return [f"{threshold:f}", *figures]


def _crop(
    diagnosis: Diagnosis, mistake: Mistake, colour: Colour, raster_options: dict[str, Any]
) -> _Crop:
    (name,), (score,) = mistake.box.classes.tolist(), mistake.box.scores
    name += f" {score:.2f}" if colour == FALSE_POSITIVE else ""
    x, y = mistake.box.corners[0].mean(0)
    location = f"{list(diagnosis.report.files)[mistake.image]} at {x:.0f}, {y:.0f}"
    pixels = draw_mistake(diagnosis, mistake, colour, **raster_options)
    return _Crop(name, mistake.reason, location, None if pixels is None else _jpeg(pixels))


def _jpeg(pixels: Pixels) -> str:
    data = io.BytesIO()
    Image.fromarray(pixels).save(data, "JPEG", quality=92, subsampling=0)
    return base64.b64encode(data.getvalue()).decode()
