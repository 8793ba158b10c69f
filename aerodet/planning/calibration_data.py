"""The data for int8 quantisation: one part to calibrate on, and a separate part to score on."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from rasterio.features import geometry_mask
from rasterio.transform import Affine

from aerodet.data.holdout import scene_of
from aerodet.data.layouts import find_splits, scoring_split
from aerodet.data.provenance import image_digest, unseen_part
from aerodet.errors import AerodetError
from aerodet.formats.choices import LabelOptions
from aerodet.formats.records import LabelledImage, Split
from aerodet.formats.sources import HORIZONTAL, ORIENTED
from aerodet.inference.predictor import Predictor
from aerodet.planning.blocks import moved, outline
from aerodet.planning.validation import set_aside, used_labels
from aerodet.scenes.neighbours import shared_ground
from aerodet.scenes.raster import Pixels

_TILES = 64


def divide(predictor: Predictor, data: Path, options: LabelOptions) -> tuple[Split, Split]:
    """Return what to calibrate on and what to score on. They share no pixel.

    The scored part is that of `aerodet evaluate`. If that is all there is, some is held out.
    """
    settings = predictor.settings
    options = replace(options, heading=settings.heading)
    kind = HORIZONTAL if settings.upright else ORIENTED
    whole = scoring_split(data, predictor.classes, kind=kind, options=options)
    scored: Split | None = unseen_part(whole, settings.provenance, settings.held_out_from)
    first, *others = find_splits(data, kind=kind, options=options).values()
    pool = first.read(predictor.classes) if others else whole
    if scored is whole and not others:
        pool, scored = set_aside(whole)
    if scored is None or not len(used_labels(scored.images)):
        raise AerodetError(f"{data} has too few labels to set some aside for scoring.")
    if not (images := _without_scored_areas(pool.images, scored.images)):
        raise AerodetError(f"{data} has no imagery to calibrate on, apart from the scored part.")
    return replace(pool, images=images), scored


def _without_scored_areas(
    pool: list[LabelledImage], scored: list[LabelledImage]
) -> list[LabelledImage]:
    """Remove the areas that the scored images show, also in a copy, a patch or another raster."""
    taken: dict[int, list[shapely.Geometry]] = defaultdict(list)
    by_content = defaultdict(list)
    for image in scored:
        by_content[image_digest(image.path)].append(outline(image))
    images = [*pool, *scored]
    for group in shared_ground({number: image.path for number, image in enumerate(images)}):
        in_pool, first = [number for number in group if number < len(pool)], images[group[0]]
        if in_pool and (others := [images[number] for number in group if number >= len(pool)]):
            shown = np.concatenate([moved(np.array([outline(i)]), i, first) for i in others])
            for number in in_pool:
                taken[number].extend(moved(shown, first, pool[number]))
    scenes, kept = {scene_of(image) for image in scored}, []
    for number, image in enumerate(pool):
        excluded = shapely.union_all([*taken[number], *by_content[image_digest(image.path)]])
        area = outline(image).difference(excluded)
        is_patch = scene_of(image) != image.id and scene_of(image) in scenes
        if area.area >= 1 and not is_patch:
            kept.append(image if excluded.is_empty else replace(image, area=area))
    return kept


def calibration_tiles(predictor: Predictor, split: Split) -> list[Pixels]:
    """Return a random sample of tiles as the model sees them, black outside the images' areas.

    Tiles with labels come first: objects give the strongest activations, which must not be clipped.
    """
    reader, random = predictor.with_settings(max_tile=0).reader, np.random.default_rng(0)
    order = sorted(random.permutation(len(split.images)), key=lambda n: not split.images[n].objects)
    views, areas, empty = [], {}, []
    for number in order[:_TILES]:
        image = split.images[number]
        for view in reader.plan(number, image.path, image.area):
            if number not in areas:
                areas[number] = view.scene.area_from_raster(image.area)
                x, y = view.scene.from_raster(used_labels([image]).corners.mean(1)).T
            views.append(view)
            empty.append(not shapely.contains_xy(shapely.box(*view.window), x, y).any())
    chosen = sorted(sorted(random.permutation(len(views)), key=empty.__getitem__)[:_TILES])
    tiles = []
    for (tile,) in reader.read([[views[number]] for number in chosen]):
        if tile.error:
            raise AerodetError(tile.error)
        pixels = tile.pixels
        if (area := areas[tile.image_id]) is not None:
            grid = Affine.translation(*tile.window[:2]) @ Affine.scale(*1 / tile.zoom)
            pixels = pixels * ~geometry_mask([area], pixels.shape[:2], grid)[..., None]
        tiles.append(pixels)
    return tiles
