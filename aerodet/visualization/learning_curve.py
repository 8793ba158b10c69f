"""The validation curve of a training run."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from aerodet.outputs import writing
from aerodet.visualization.plotting import plain_style


def save_learning_curve(path: Path, rows: Sequence[Sequence[float]]) -> None:
    """Plot rows of step, AP50 and AP50:95, the last two as fractions."""
    steps, *scores = np.transpose(rows)
    with plain_style(), writing(path, overwrite=True) as partial:
        figure = Figure((5, 3.2), dpi=130, layout="constrained")
        axes = figure.subplots()
        for name, values in zip(("AP50", "AP50:95"), scores, strict=True):
            axes.plot(steps, 100 * values, "o-", label=name)
        axes.set(xlabel="step", ylabel="held-out AP", xlim=(0, None), ylim=(0, 102))
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(partial)
