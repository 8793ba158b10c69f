"""A score as one self-contained HTML page."""

from collections.abc import Iterator
from decimal import ROUND_FLOOR, Decimal
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from aerodet.evaluation.diagnosis import Curve, Diagnosis, SizeScore
from aerodet.evaluation.report import Report, cell
from aerodet.outputs import write_output
from aerodet.visualization.crops import draw_mistake
from aerodet.visualization.curves import precision_recall_plot, threshold_plot
from aerodet.visualization.markup import Html, document, image, table, tag
from aerodet.visualization.scenes import FALSE_ALARM, MISS

_CROPS = 12


def write_report(
    report: Report, folder: Path, title: str = "Score", *, overwrite: bool = False, **reading: Any
) -> Path:
    """Write `folder/report.html` and return that path. `reading` is passed to `Raster`."""
    diagnosis = Diagnosis(report)
    parts = [
        *_summary(diagnosis),
        *_curves(diagnosis),
        *_thresholds(diagnosis),
        *_confusions(diagnosis),
        *_sizes(diagnosis),
        *_mistakes(diagnosis, reading),
    ]
    write_output(path := folder / "report.html", document(title, parts), overwrite=overwrite)
    return path


def _summary(diagnosis: Diagnosis) -> Iterator[Html]:
    report = diagnosis.report
    headline = tag("b", f"mAP {cell(report.mean('ap'))} at IoU {report.iou_name}. ")
    yield tag("p", headline, f"{report.heading()}.")
    yield tag("h2", "Classes")
    titles, *rows = report.table()
    yield table(titles, rows, "total")
    angle = "" if report.upright else " The angle error is the hits' median, in degrees."
    for note in f"AP, precision, recall and F1 are in percent.{angle}", *report.footnotes():
        yield tag("div", tag("small", note))


def _curves(diagnosis: Diagnosis) -> Iterator[Html]:
    yield tag("h2", "Precision and recall")
    yield tag("p", f"At IoU {diagnosis.iou:g}. The dot marks the class's best F1.")
    yield Html(precision_recall_plot(diagnosis))


def _thresholds(diagnosis: Diagnosis) -> Iterator[Html]:
    yield tag("h2", "Best score threshold")
    if diagnosis.overall.best is None:
        yield tag("p", "No detection finds an object, so no threshold is best.")
        return
    hits, alarms, misses = map(len, diagnosis.verdicts)
    yield tag(
        "p",
        f"At IoU {diagnosis.iou:g}, F1 over all classes is highest with ",
        tag("b", f"--min-score {_best(diagnosis.overall)[0]}"),
        f". Hits: {hits}, misses: {misses}, false alarms: {alarms}.",
    )
    yield Html(threshold_plot(diagnosis.overall))
    curves = [*diagnosis.curves.items(), ("all classes", diagnosis.overall)]
    rows = ([name, *_best(curve)] for name, curve in curves)
    yield table(["class", "threshold", "precision", "recall", "F1"], rows, "total")


def _best(curve: Curve) -> list[str]:
    """The threshold is rounded down, with enough digits to keep exactly the same detections."""
    if (best := curve.best) is None:
        return ["-"] * 4
    exact, below = Decimal(str(curve.scores[best])), curve.scores[best + 1 :].max(initial=-inf)
    rounded = (exact.quantize(Decimal(10) ** -digits, ROUND_FLOOR) for digits in range(2, 12))
    threshold = next((value for value in rounded if float(value) > below), exact)
    figures = (cell(values[best]) for values in (curve.precision, curve.recall, curve.f1))
    return [f"{threshold:f}", *figures]


def _confusions(diagnosis: Diagnosis) -> Iterator[Html]:
    counts, names = diagnosis.confusions(), [*diagnosis.report.classes, "background"]
    shares = counts / counts.sum(1, keepdims=True).clip(1)

    def shaded(true: int, detected: int) -> str:
        if not counts[true, detected]:
            return ""
        ink = "31 111 178" if true == detected else "217 115 13"
        style = f"background: rgb({ink} / {0.1 + 0.55 * shares[true, detected]:.2f})"
        return tag("td", str(counts[true, detected]), style=style)

    yield tag("h2", "Confusions")
    yield tag(
        "p",
        "At the best threshold. A row is what was labelled, a column what was detected. The last "
        "column counts objects that nothing matched; the last row counts detections that matched "
        "nothing, such as duplicates and badly placed boxes. Darker is a larger share of the row.",
    )
    rows = ([name, *(shaded(n, m) for m in range(len(names)))] for n, name in enumerate(names))
    yield table(["labelled ↓ detected →", *(tag("span", name) for name in names)], rows, "matrix")


def _sizes(diagnosis: Diagnosis) -> Iterator[Html]:
    def title(size: SizeScore) -> Html:
        name, low, high = size.band
        span = f"{low:g}–{high:g} px" if high < inf else f"from {low:g} px"
        return tag("div", name, tag("div", tag("small", span)))

    report, sizes = diagnosis.report, diagnosis.sizes()
    borrowed = "" if report.protocol.sizes else " These bands are not part of the protocol."
    yield tag("h2", "AP by size")
    yield tag(
        "p", f"At IoU {report.iou_name}. Size is the square root of an object's area.{borrowed}"
    )
    rows = [
        ["objects", *(str(size.objects) for size in sizes)],
        *([name, *(cell(size.aps[n]) for size in sizes)] for n, name in enumerate(report.classes)),
        ["mean", *(cell(size.mean) for size in sizes)],
    ]
    yield table(["", *map(title, sizes)], rows, "total")


def _mistakes(diagnosis: Diagnosis, reading: dict[str, Any]) -> Iterator[Html]:
    files = diagnosis.report.files
    ids = list(files)
    present = np.array([any(path.is_file() for path, _ in parts) for parts in files.values()])
    if not present.any():
        yield tag("h2", "Worst misses and false alarms")
        yield tag("p", "The images were not found beside the labels, so there are no crops.")
        return
    kinds = (
        ("misses", diagnosis.worst_misses, MISS, "In yellow; never found and largest first."),
        (
            "false alarms",
            diagnosis.worst_false_alarms,
            FALSE_ALARM,
            "In red; most confident first.",
        ),
    )
    for kind, choose, colour, note in kinds:
        figures = []
        for mistake in choose(present, _CROPS):
            (name,), (score,) = mistake.box.classes.tolist(), mistake.box.scores
            name += f" {score:.2f}" if colour == FALSE_ALARM else ""
            x, y = mistake.box.corners[0].mean(0)
            place = tag("small", f"{ids[mistake.image]} at {x:.0f}, {y:.0f}")
            crop = draw_mistake(diagnosis, mistake, colour, **reading)
            picture = "The image cannot be read." if crop is None else image(crop, name)
            caption = tag("figcaption", tag("b", name), mistake.reason, place)
            figures.append(tag("figure", picture, caption))
        note += " Classes and images take turns. Other labels are white, other detections blue."
        if not present.all():
            note += f" Only {present.sum()} of the {len(ids)} images were found."
        yield tag("h2", f"Worst {kind}")
        yield tag("p", note if figures else "There are none to show.")
        yield tag("div", *figures, class_="crops")
