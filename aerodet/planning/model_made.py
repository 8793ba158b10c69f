"""Labels that a model drew, as in a corrected map. They have a confidence below 1.

Nobody can tell whether such a box was checked. A model that learns from them agrees with them more
than with the truth, so they make a poor test.
"""

from collections.abc import Sequence

import numpy as np
import shapely

from aerodet.evaluation.report import Report
from aerodet.formats.records import LabelledImage
from aerodet.planning.blocks import scene_labels, split_at

# A smaller share of the held-out labels changes a score less than chance does.
TOLERATED_SHARE = 0.1


def rests_on_model(report: Report) -> bool:
    """Whether a score says how well two models agree, rather than how accurate one is."""
    return report.model_made > TOLERATED_SHARE * len(report.matcher.truth)


def hand_drawn_plots(scene: Sequence[LabelledImage], min_labels: int) -> list[LabelledImage]:
    """Limit a scene's images to the plots with `min_labels` or more labels, none model-made.

    Boxes that were added between a model's are only what it missed, so they are not a plot.
    """
    points, labels, frame = scene_labels(scene)
    by_model = labels.model_made
    if (~by_model).sum() < min_labels:
        return []
    # Overlapping rasters repeat a label, and two cells cannot have one centre.
    points, owners = np.unique(points.round(), axis=0, return_inverse=True)
    drawn = np.bincount(owners, by_model) == 0
    diagram = shapely.voronoi_polygons(
        shapely.multipoints(points), extend_to=shapely.box(*frame), ordered=True
    )
    tree = shapely.STRtree(cells := shapely.get_parts(diagram))
    # A plot is made of labels whose neighbours are all hand-drawn too, and of those neighbours.
    cell, neighbour = tree.query(cells[drawn], "intersects")
    inner = np.bincount(cell, ~drawn[neighbour]) == 0
    plots = shapely.get_parts(shapely.union_all(cells[np.unique(neighbour[inner[cell]])]))
    plots = [plot for plot in plots if shapely.contains_xy(plot, points).sum() >= min_labels]
    return split_at(scene, plots)[1]


def chained_error(against_map: Sequence[float], of_map: Sequence[float]) -> tuple[float, ...]:
    """Combine the interval of a count's error against a map with that of the map's own error.

    The two are taken as independent factors. If the map's error is unknown, so is the result.
    """
    if not of_map:
        return ()
    low, high = np.log1p(np.maximum([against_map, of_map], -0.999)).T
    middle, half_width = (low + high).sum() / 2, np.hypot(*(high - low)) / 2
    return tuple(np.expm1([middle - half_width, middle + half_width]).round(3).tolist())
