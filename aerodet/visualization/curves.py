"""The report's plots, as SVG."""

import io
import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from aerodet.evaluation.diagnosis import Curve, Diagnosis
from aerodet.evaluation.report import cell
from aerodet.visualization.plotting import plain_style

_COLUMNS, _TICKS = 5, (0, 0.5, 1)
_BLUE, _ORANGE = "#1f6fb2", "#d9730d"


@plain_style()
def precision_recall_plot(diagnosis: Diagnosis) -> str:
    """One panel for each class that has objects, with a dot at its best F1."""
    scores = {name: row for name, row in diagnosis.report.classes.items() if row.objects}
    columns = min(max(len(scores), 1), _COLUMNS)
    rows = max(-(-len(scores) // columns), 1)
    side = 2.1 if columns > 3 else 3.0
    figure = Figure(
        (side * columns, (side + 0.3) * rows), layout=ConstrainedLayoutEngine(h_pad=0.1)
    )
    for number, (name, row) in enumerate(scores.items()):
        axes, curve = figure.add_subplot(rows, columns, number + 1), diagnosis.curves[name]
        # The first point's precision holds from a recall of 0.
        recall, precision = (
            np.append(0, curve.recall),
            np.append(curve.precision[:1], curve.precision),
        )
        if (best := curve.best) is not None:
            axes.plot(recall, precision, color=_BLUE, drawstyle="steps-pre")
            axes.plot(curve.recall[best], curve.precision[best], "o", color=_ORANGE)
        else:
            axes.text(0.5, 0.5, "nothing found", ha="center", color="grey")
        ap = cell(row.ap if diagnosis.report.iou else row.ap50)
        axes.set_title(f"{textwrap.fill(name, 26, max_lines=2)}\nAP{100 * diagnosis.iou:g} {ap}")
        axes.set(xlim=(-0.02, 1.02), xticks=_TICKS, xlabel="recall")
        _finish(axes, "" if number % columns else "precision")
    return _svg(figure)


@plain_style()
def threshold_plot(curve: Curve) -> str:
    """Precision, recall and F1 against the confidence threshold."""
    figure = Figure((6.5, 2.8), layout="constrained")
    axes = figure.add_subplot()
    for name, values, colour, dashes in (
        ("precision", curve.precision, _BLUE, "--"),
        ("recall", curve.recall, "grey", ":"),
        ("F1", curve.f1, _ORANGE, "-"),
    ):
        axes.plot(curve.scores, values, dashes, color=colour, label=name)
    if (best := curve.best) is not None:
        axes.plot(curve.scores[best], curve.f1[best], "o", color=_ORANGE)
    axes.set(xlim=(curve.scores.min(initial=0), curve.scores.max(initial=1)))
    axes.set_xlabel("confidence threshold")
    _finish(axes, "")
    figure.legend(loc="outside right center", frameon=False)
    return _svg(figure)


def _finish(axes: Axes, label: str) -> None:
    axes.set(ylim=(-0.02, 1.04), yticks=_TICKS, ylabel=label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    return text.getvalue()[text.getvalue().index("<svg") :]
