"""IGOFormer's model figures: matching trajectories (Fig. 2) and correlation maps (Fig. 3).

Shapes: S stages, N queries, G objects, K x K = T RoI positions.
"""

from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor, nn

from aerodet.geometry.boxes import Floats, Indices, boxes_to_corners
from aerodet.modeling.assignment import match
from aerodet.modeling.structures import Predictions, Targets
from aerodet.scenes.raster import Pixels
from aerodet.visualization.model_figures import Drawer, Sample, inputs_of
from aerodet.visualization.sheet import Sheet, badge, outline
from igoformer.detector import IGOFormer
from igoformer.interaction import GeometryAugmentation
from igoformer.momentum import Momentum

_ROWS, _ROTATIONS, _CROP = 5, (0, 30, 60), 112
_QUERY_COLOURS = ("#4fc3ff", "#ff9a3c", "#6be675", "#ff7ad9", "#ffe84a", "#b9a0ff", "#ff6b6b")
_STARS = {"centre": "lime", "corner": "cyan"}
_RATIOS = 0.01, 0.1, 1, 10


def igoformer_figures(model: nn.Module) -> dict[str, Drawer]:
    """Return the figures that suit a model; none if it is not an IGOFormer."""
    if not isinstance(model, IGOFormer):
        return {}
    figures = {"matching": Drawer(partial(draw_matching, model), needs_labels=True)}
    if _augmentations(model):
        figures["correlations"] = Drawer(partial(draw_correlations, model))
    return figures


def matched_queries(model: IGOFormer, sample: Sample, stages: Predictions) -> Indices:
    """Return each object's query, or -1, without and with momentum: (2, S, G).

    A model that was trained without momentum is shown with the paper's.
    """
    boxes, classes = sample.instances.gt_boxes.tensor, sample.instances.gt_classes
    count, momentum = len(boxes), model.criterion.momentum
    targets = Targets(boxes, classes, torch.zeros_like(classes), [count], boxes.new_tensor(count))
    if momentum.smoothing == "none":
        momentum = Momentum(smoothing="adaptive", alpha=momentum.alpha)
    costs = model.criterion.terms.costs(stages, targets)
    matches = match(torch.cat([costs.sum(0), momentum(costs, stages, targets.images)]), [count])
    queries = torch.full((len(matches.objects), count), -1)
    return queries.scatter_(1, matches.objects, matches.queries).view(2, -1, count).numpy()


def draw_matching(model: IGOFormer, sample: Sample) -> Figure:
    stages = sample.run(model)
    queries, boxes = matched_queries(model, sample, stages), stages.boxes[:, 0].cpu().numpy()
    changes = (np.diff(queries, axis=1) != 0).sum(1)
    chosen = np.argsort(-changes.sum(0), kind="stable")[:_ROWS].tolist()
    titles = [f"stage {number + 1}" for number in range(len(boxes))]
    sheet = Sheet(
        sample,
        "Which query each object is matched to, stage by stage",
        "The dashed box is the label. The coloured box is what the matched query predicts at that "
        "stage. Within a row each query has its own colour, so a new colour means that the object "
        "changed its query, which gives training conflicting targets. The rows show the objects "
        f"that change most; the headings count the changes of all {changes.shape[1]} in the tile.",
        chosen,
        {
            f"Without momentum (changes: {changes[0].sum()})": titles,
            f"With momentum (changes: {changes[1].sum()})": titles,
        },
    )
    for cells, row in zip(sheet.cells, chosen, strict=True):
        label, path = sample.objects.corners[[row]], queries[:, :, row].ravel()
        corners = boxes_to_corners(boxes[np.arange(len(path)) % len(boxes), path])
        distinct = list(dict.fromkeys(path))
        for axes, query, box in zip(cells, path, corners, strict=True):
            sheet.show(axes, np.concatenate([label, corners[path >= 0]]))
            outline(axes, label, "white", 1, "--")
            if query < 0:
                badge(axes, "no query left", "white")
                continue
            colour = _QUERY_COLOURS[distinct.index(query) % len(_QUERY_COLOURS)]
            outline(axes, box[None], colour, 1.8)
            badge(axes, f"query {query}", colour)
    return sheet.figure


def rotated_correlations(model: IGOFormer, sample: Sample) -> tuple[list[int], Floats, Floats]:
    """Repeat the last stage's interactions on the largest objects, with their boxes rotated.

    Return the objects, their boxes (objects, rotations, 5), and the correlations (objects,
    rotations, T, K, K) averaged over the groups.
    """
    decoder, stage, iga = model.decoder, model.decoder.stages[-1], _augmentations(model)[-1]
    attention: Any = stage.cross_attention
    with (
        inputs_of(decoder) as decoded,
        inputs_of(stage) as staged,
        inputs_of(attention) as attended,
    ):
        queries = matched_queries(model, sample, sample.run(model))[1, -1]
    largest = sample.instances.gt_boxes.area().argsort(descending=True, stable=True).tolist()
    chosen = [row for row in largest if queries[row] >= 0][:_ROWS]
    repeated = queries[chosen].repeat(len(_ROTATIONS)).tolist()
    boxes: Tensor = staged[1][:, repeated]
    boxes[..., 4] += boxes.new_tensor(_ROTATIONS * len(chosen))
    size = decoder.roi_size
    with model.autocast(), inputs_of(iga) as augmented:
        rois = decoder.pool(decoded[0], boxes, size)
        attention.interact(*attention.prepare(attended[0][:, repeated], rois))
        maps = iga.correlations(augmented[0]).float().mean(1)
    shape = len(chosen), len(_ROTATIONS)
    return (
        chosen,
        boxes.view(*shape, 5).cpu().numpy(),
        maps.view(*shape, -1, size, size).cpu().numpy(),
    )


def draw_correlations(model: IGOFormer, sample: Sample) -> Figure:
    chosen, boxes, maps = rotated_correlations(model, sample)
    size = maps.shape[-1]
    marks = (size // 2, size // 2), (size // 6, size // 6)  # row and column
    titles = ["inside the box", *(f"{name} star" for name in _STARS)]
    sheet = Sheet(
        sample,
        "How the features inside a query's box correlate",
        f"The last stage reads a query's box as {size} x {size} features; the crop shows that box "
        "stretched to a square. Each map shows how strongly the starred feature correlates with "
        "each of them, averaged over the groups. Rotating the box off the object shows whether the "
        "pattern follows the object or the box. The rows show the largest objects.",
        chosen,
        {
            f"Box rotated by {rotation}°" if rotation else "The query's own box": titles
            for rotation in _ROTATIONS
        },
    )
    scale = ScalarMappable(LogNorm(_RATIOS[0], _RATIOS[-1], clip=True), "magma")
    sheet.colour_bar(scale, "correlation, as a multiple of the map's mean", _RATIOS)
    for row, rotation in np.ndindex(boxes.shape[:2]):
        crop, *cells = sheet.cells[row][rotation * len(titles) : (rotation + 1) * len(titles)]
        extent = -0.5, size - 0.5, size - 0.5, -0.5
        crop.imshow(roi_crop(sample.pixels[..., :3], boxes[row, rotation]), extent=extent)
        for axes, (y, x), colour in zip(cells, marks, _STARS.values(), strict=True):
            axes.imshow(scale.to_rgba(maps[row, rotation, y * size + x] * size**2))
            for marked in crop, axes:
                marked.plot(
                    x, y, "*", color=colour, markersize=10, markeredgecolor="black", mew=0.5
                )
    return sheet.figure


def roi_crop(pixels: Pixels, box: Floats) -> Pixels:
    """Return what lies in a box as RoIAlign lays it out: its width runs left to right."""
    square = np.array([[0, 0], [_CROP, 0], [_CROP, _CROP]], np.float32)
    corners = boxes_to_corners(box)[0, :3].astype(np.float32)
    warp = cv2.getAffineTransform(corners - 0.5, square - 0.5)
    return np.asarray(cv2.warpAffine(pixels, warp, (_CROP, _CROP)), np.uint8)


def _augmentations(model: IGOFormer) -> list[GeometryAugmentation]:
    steps = model.decoder.stages[-1].modules()
    return [step for step in steps if isinstance(step, GeometryAugmentation)]
