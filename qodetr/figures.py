"""QO-DETR's model figures: the anchor boxes, layer by layer.

Shapes: S layers, N queries, K classes.
"""

from functools import partial

import numpy as np
import torch
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from torch import Tensor, nn

from aerodet.geometry.boxes import envelopes_to_corners
from aerodet.geometry.polygons import polygon_iou
from aerodet.visualization.model_figures import Drawer, Sample, inputs_of
from aerodet.visualization.sheet import Sheet, badge, outline
from qodetr.boxes import from_corners, generalised_iou, to_corners
from qodetr.detector import QODETR

_ROWS, _COLOUR = 3, "#ff9a3c"


def qodetr_figures(model: nn.Module) -> dict[str, Drawer]:
    """Return the figures that suit a model; none if it is not a QO-DETR."""
    return {"anchors": Drawer(partial(draw_anchors, model))} if isinstance(model, QODETR) else {}


def anchors_by_layer(model: QODETR, sample: Sample) -> tuple[Tensor, Tensor]:
    """Return the proposed and refined anchors (S + 1, N, 4) in pixels, and the scores (N, K)."""
    with inputs_of(model.decoder) as given:
        logits, boxes = sample.run(model)
    memory, _, anchors = given
    proposed = to_corners(anchors.sigmoid()) * memory.canvas.repeat(1, 1, 2)
    return torch.cat([proposed, boxes[:, 0]]), logits[-1, 0].sigmoid()


def draw_anchors(model: QODETR, sample: Sample) -> Figure:
    anchors, scores = anchors_by_layer(model, sample)
    truth = sample.instances.gt_boxes.tensor
    fits = generalised_iou(from_corners(anchors[-1]), from_corners(truth)[:, None])
    queries = (fits + scores.T[sample.instances.gt_classes]).argmax(1).cpu().numpy()
    corners = envelopes_to_corners(anchors.cpu()).reshape(len(anchors), -1, 4, 2)
    objects = envelopes_to_corners(truth.cpu())
    overlaps = np.array([polygon_iou(layer[queries], objects) for layer in corners])
    # A query that suits several objects is shown once, with the one that it fits best.
    rising = np.argsort(overlaps[-1] + sample.objects.scores)
    rows = list({queries[row]: int(row) for row in rising}.values())
    chosen = sorted(rows, key=lambda row: -abs(overlaps[-1, row] - overlaps[0, row]))[:_ROWS]
    sheet = Sheet(
        sample,
        "How the decoder refines its anchor boxes",
        "Each query starts from an anchor that the encoder proposes, and every layer moves it. The "
        "top row shows all anchors; the higher a query's confidence, the more solid its box. Each "
        f"row below follows the query that finds one object, whose {sample.outline} is dashed, and "
        "gives the overlap (IoU) of the two. These are the objects whose overlap changes most.",
        chosen,
        {"Anchors": ["as proposed", *(f"after layer {n}" for n in range(1, len(anchors)))]},
        first_row=f"all {len(scores)} queries",
        side=2.0,
    )
    best = scores.amax(1).cpu().numpy()
    colours = to_rgba_array([_COLOUR] * len(best), 0.15 + 0.85 * best / max(best.max(), 1e-9))
    for axes, layer in zip(sheet.cells[0], corners, strict=True):
        sheet.show(axes)
        outline(axes, layer, colours, 0.8)
    for cells, row in zip(sheet.cells[1:], chosen, strict=True):
        path = corners[:, queries[row]]
        for axes, box, overlap in zip(cells, path, overlaps[:, row], strict=True):
            sheet.show(axes, np.concatenate([objects[[row]], path]))
            outline(axes, objects[[row]], "white", 1, "--")
            outline(axes, box[None], _COLOUR, 1.8)
            badge(axes, f"IoU {overlap:.2f}", _COLOUR)
    return sheet.figure
