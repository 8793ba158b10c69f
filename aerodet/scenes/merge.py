"""Merging the detections of a scene's tiles into one set."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice, product

import numpy as np
import shapely
from numpy.typing import NDArray

from aerodet.errors import AerodetError
from aerodet.geometry.boxes import (
    Floats,
    Indices,
    boxes_to_corners,
    corners_to_boxes,
    envelopes,
    envelopes_to_corners,
    upright_corners,
)
from aerodet.geometry.fronts import facing, front_angles, quarter_turns
from aerodet.geometry.nms import polygon_nms
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import (
    areas,
    clip,
    intersection_areas,
    touching_pairs,
    visible_fractions,
)
from aerodet.scenes.tiles import Window

STRATEGIES = ("seams", "nms")

# A box that comes this close to a seam, in pixels or as a fraction of its window, may be a piece of
# something longer.
_MARGIN, _MARGIN_FRACTION = 3, 0.005
# If another tile shows that the object continues, a piece may end this many margins from the seam.
_SHORT_OF_SEAM = 4
# A window that shows less than this fraction of a box has cut it.
_MIN_VISIBLE = 0.9
# Two boxes show one object if their IoU within the tiles' overlap is above this...
_SAME_IOU = 0.3
# ...or if one is a piece and this much of it lies in the other.
_SAME_PART = 0.6
# Boxes of different classes need a higher IoU, since a ship is not a piece of its harbour. The
# first value holds if one is a piece, and the second if both are whole.
_SAME_IOU_IF_CUT, _SAME_IOU_IF_WHOLE = 0.5, 0.7
# A box cannot be the whole of a piece that is this many times as large.
_MAX_PIECE_RATIO = 1.5
# Pairs per pass, which bounds the memory that a huge scene takes.
_CHUNK = 20_000
_TILES_AT_ONCE, _BOXES_AT_ONCE = 1024, 30_000
# A box with less than this fraction of its object's best confidence does not affect its outline.
CREDIBLE = 0.5


def merge_tiles(
    tiles: Iterable[tuple[Window, Objects]],
    strategy: str = "seams",
    nms_iou: float = 0.1,
    *,
    upright: bool = False,
) -> Objects:
    """Merge detections, each in its window's pixels, into the scene's; most confident first.

    `seams` gives one box per object and never compares two boxes of one tile, so close neighbours
    survive. `nms` is the DOTA protocols' per-class NMS at `nms_iou`. Set `upright` for a
    detector of horizontal boxes: joined pieces then stay horizontal, and `nms` takes Task 2's IoU.
    """
    if strategy not in STRATEGIES:
        raise AerodetError(f"Unknown merge '{strategy}'. Choose from: {', '.join(STRATEGIES)}.")
    detections, windows, tile_of = _collect(tiles)
    detections = detections.with_corners(detections.corners + windows[tile_of, None, :2])
    if strategy == "nms":
        outlines = (
            upright_corners(detections.corners, inclusive=True) if upright else detections.corners
        )
        return detections[polygon_nms(outlines, detections.scores, nms_iou, detections.classes)]
    if len(windows) > 1:
        detections = Objects.concatenate(
            _close_seams(detections[rows], windows, tile_of[rows], upright)
            for rows in _independent_sets(detections.corners)
        )
    return detections[np.argsort(-detections.scores, kind="stable")]


def _collect(tiles: Iterable[tuple[Window, Objects]]) -> tuple[Objects, Floats, Indices]:
    """Return all detections, the (W, 4) windows, and each detection's window.

    Tiles are packed into arrays as they come, since a scene may have a million. Of the empty ones,
    only those that show how far the scene reaches are kept.
    """
    tiles, parts, tables = iter(tiles), [], [np.zeros((0, 5), int)]
    while block := list(islice(tiles, _TILES_AT_ONCE)):
        table = np.array([(*window, len(part)) for window, part in block])
        kept = table[:, 4] > 0
        kept[[*table[:, :2].argmin(0), *table[:, 2:4].argmax(0)]] = True
        tables.append(table[kept])
        parts.append(Objects.concatenate(part for _, part in block if len(part)))
    table = np.concatenate(tables)
    tile_of = np.repeat(np.arange(len(table)), table[:, 4].astype(int))
    return Objects.concatenate(parts), table[:, :4].astype(float), tile_of


def _independent_sets(corners: Floats) -> Iterator[Indices]:
    """Split boxes, from the top down, into sets that do not touch and can be merged separately."""
    _, tops, _, bottoms = envelopes(corners).T
    coming, waiting = np.argsort(tops, kind="stable"), np.zeros(0, np.intp)
    # Taking at least as many as are waiting keeps the time linear where all boxes touch.
    while len(coming) > (count := max(_BOXES_AT_ONCE, len(waiting))):
        rows, coming = np.concatenate([waiting, coming[:count]]), coming[count:]
        i, j = touching_pairs(corners[rows], corners[rows])
        unfinished = bottoms[rows] >= tops[coming[0]]
        while (reached := unfinished[i] & ~unfinished[j]).any():
            unfinished[j[reached]] = True
            i, j = i[~unfinished[j]], j[~unfinished[j]]
        waiting = rows[unfinished]
        yield np.sort(rows[~unfinished])
    yield np.sort(np.concatenate([waiting, coming]))


def _close_seams(detections: Objects, windows: Floats, tile_of: Indices, upright: bool) -> Objects:
    cut, size = _at_seam(detections.corners, windows, tile_of), areas(detections.corners)
    corners, scores = detections.corners.copy(), detections.scores.copy()
    kept = np.ones(len(detections), bool)
    pairs = _same_objects(detections, windows, tile_of, cut)
    piece, other = np.concatenate([pairs, pairs[:, ::-1]]).T
    is_credible = scores[other] >= CREDIBLE * scores[piece]
    # A box that ends just short of the seam is a piece too, if its object continues in another
    # tile.
    continues = _beyond_seam(detections.corners[other], windows, tile_of[piece])
    near = _at_seam(detections.corners, windows, tile_of, _SHORT_OF_SEAM)[piece]
    cut[piece[is_credible & near & continues & (size[other] > size[piece])]] = True
    # A piece is dropped if another tile sees the whole object, whatever the piece's class.
    fits = is_credible & (size[piece] <= _MAX_PIECE_RATIO * size[other])
    kept[piece[cut[piece] & ~cut[other] & fits]] = False

    first, second = pairs.T
    joinable = (detections.classes[first] == detections.classes[second]) | ~(
        cut[first] | cut[second]
    )
    # A dropped piece must not link its object to the pieces of the next one.
    joinable &= (kept[first] & kept[second]) | ~(cut[first] & cut[second])
    votes = np.ones(len(detections), int)
    for members in _gather(pairs[joinable], tile_of, cut):
        votes[members] = len(members)
        best = scores[members].max()
        credible = members[scores[members] >= CREDIBLE * best]
        largest_piece = size[credible[cut[credible]]].max(initial=0)
        whole = credible[~cut[credible] & (_MAX_PIECE_RATIO * size[credible] >= largest_piece)]
        choices = whole if len(whole) else credible
        keeper = choices[scores[choices].argmax()]
        if not len(whole):
            corners[keeper] = _enclose(corners[credible], upright)
            if detections.has_front[keeper]:
                corners[keeper] = _with_voted_front(corners[keeper], detections[credible])
        kept[members] = (members == keeper) & kept[credible].any()
        scores[keeper] = best
    # Some tiles may see two objects where at least twice as many see one. The second is dropped.
    outvoted = (votes[other] >= np.maximum(3, 2 * votes[piece])) & is_credible & ~cut[other]
    kept[piece[outvoted & fits]] = False
    return replace(detections, corners=corners, scores=scores)[kept]


def _at_seam(
    corners: Floats, windows: Floats, tile_of: Indices, margins: float = 1
) -> NDArray[np.bool_]:
    """Which boxes reach an edge of their window that is not an edge of the scene."""
    clearance = (envelopes(corners) - windows[tile_of]) * [1, 1, -1, -1]
    margin = np.maximum(_MARGIN, _MARGIN_FRACTION * (windows[:, 2:] - windows[:, :2]).max(1))
    return ((clearance < margins * margin[tile_of, None]) & _seams(windows)[tile_of]).any(1)


def _beyond_seam(corners: Floats, windows: Floats, tiles: Indices) -> NDArray[np.bool_]:
    """Which boxes reach well across a seam of the given windows."""
    bounds = np.where(_seams(windows), windows, [-1e12, -1e12, 1e12, 1e12])
    return visible_fractions(corners, bounds[tiles]) < _MIN_VISIBLE


def _seams(windows: Floats) -> NDArray[np.bool_]:
    return windows != np.concatenate([windows[:, :2].min(0), windows[:, 2:].max(0)])


def _same_objects(
    detections: Objects, windows: Floats, tile_of: Indices, cut: NDArray[np.bool_]
) -> Indices:
    """Return the (P, 2) pairs of boxes from two tiles that show one object, best match first."""
    outlines, near = envelopes_to_corners(windows), []
    for rows in _chunks(np.arange(len(detections))):
        box, window = touching_pairs(detections.corners[rows], outlines)
        near.append(rows[np.unique(box[window != tile_of[rows[box]]])])
    rows = np.concatenate(near)
    pairs = rows[
        np.column_stack(touching_pairs(detections.corners[rows], detections.corners[rows]))
    ]
    pairs = pairs[tile_of[pairs[:, 0]] < tile_of[pairs[:, 1]]]
    # The envelopes of slanted neighbours often meet where the boxes do not.
    meet = [intersection_areas(*detections.corners[part.T]) > 0 for part in _chunks(pairs)]
    pairs = pairs[np.concatenate(meet)]
    match_scores = np.concatenate(
        [_match_scores(detections, windows, tile_of, cut, p) for p in _chunks(pairs)]
    )
    same = np.flatnonzero(match_scores >= 0)
    return pairs[same[np.argsort(-match_scores[same], kind="stable")]]


def _chunks(rows: Indices) -> list[Indices]:
    return np.array_split(rows, len(rows) // _CHUNK + 1)


def _match_scores(
    detections: Objects, windows: Floats, tile_of: Indices, cut: NDArray[np.bool_], pairs: Indices
) -> Floats:
    """Score how well each pair matches within the tiles' overlap; -1 if it is not one object."""
    i, j = pairs.T
    first, second = windows[tile_of[i]], windows[tile_of[j]]
    tile_overlap = np.hstack([np.maximum(first, second)[:, :2], np.minimum(first, second)[:, 2:]])
    (a, a_shown), (b, b_shown) = (
        clip(detections.corners[i], tile_overlap),
        clip(detections.corners[j], tile_overlap),
    )

    shared = intersection_areas(a, b) * ((a_shown > 0) & (b_shown > 0))
    a_area, b_area = np.maximum(areas(a), 1e-300), np.maximum(areas(b), 1e-300)
    overlap = shared / (a_area + b_area - shared)
    part = np.maximum(cut[i] * shared / a_area, cut[j] * shared / b_area)
    same = np.where(
        detections.classes[i] == detections.classes[j],
        (overlap > _SAME_IOU) | (part > _SAME_PART),
        overlap > np.where(cut[i] | cut[j], _SAME_IOU_IF_CUT, _SAME_IOU_IF_WHOLE),
    )
    return np.where(same, overlap * np.minimum(detections.scores[i], detections.scores[j]), -1)


def _gather(pairs: Indices, tile_of: Indices, cut: NDArray[np.bool_]) -> list[Indices]:
    """Chain pairs into groups that hold at most one box of any tile.

    Two groups join only if half of the pairs between their whole boxes show one object. Otherwise
    one inaccurate box would chain two neighbours.
    """
    linked, is_cut = set(map(frozenset, pairs.tolist())), cut.tolist()

    def agree(a: Iterable[int], b: Iterable[int]) -> bool:
        wholes = ([box for box in group if not is_cut[box]] for group in (a, b))
        votes = [frozenset(pair) in linked for pair in product(*wholes)]
        return 2 * sum(votes) >= len(votes)

    group_of: dict[int, dict[int, int]] = {}  # box -> its group, as tile -> box
    for pair in pairs.tolist():
        a, b = (group_of.get(box) or {int(tile_of[box]): box} for box in pair)
        if a.keys().isdisjoint(b) and agree(a.values(), b.values()):
            joined = a | b
            group_of.update(dict.fromkeys(joined.values(), joined))
    groups = {id(group): group for group in group_of.values()}
    return [np.array(list(group.values())) for group in groups.values()]


def _with_voted_front(corners: Floats, pieces: Objects) -> Floats:
    """Start (4, 2) corners at the side that their pieces vote for, by area and confidence."""
    angle = front_angles(corners[None])
    turns = quarter_turns(angle, front_angles(pieces.corners)) % 4
    votes = np.bincount(turns, areas(pieces.corners) * pieces.scores)
    return facing(corners[None], angle + 90 * votes.argmax())[0]


def _enclose(pieces: Floats, upright: bool) -> Floats:
    """Return the corners of the smallest rectangle around (N, 4, 2) pieces."""
    if upright:
        return envelopes_to_corners([*pieces.min((0, 1)), *pieces.max((0, 1))])[0]
    hull = shapely.get_coordinates(shapely.multipoints(pieces.reshape(-1, 2)).convex_hull)
    return boxes_to_corners(corners_to_boxes(hull[None]))[0]
