"""VRT mosaics that lie beside their own sources, and so would show the same ground twice."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import shapely

from aerodet.errors import AerodetError
from aerodet.formats.features import projected
from aerodet.scenes.raster import Raster, is_image

logger = logging.getLogger(__name__)


def repeated_images(images: Iterable[Path]) -> set[Path]:
    """Return the images to skip: sources that a VRT shows whole, or a VRT that crops them."""
    given = {_normal(path): path for path in images}
    repeated: set[Path] = set()
    for path in [path for path in given if path.suffix.lower() == ".vrt"]:
        with suppress(AerodetError), Raster(path) as mosaic:  # a broken one is reported when used
            files = {_normal(file) for file in mosaic.files} - {path}
            sources = files & given.keys()
            whole = {source for source in sources if _shows_whole(mosaic, source)}
            elsewhere = any(is_image(file) for file in files - sources)
            if whole != sources and not elsewhere:
                logger.info("%s shows only a part of the other images, so it is skipped.", path)
                repeated.add(path)
            elif whole and whole <= repeated:
                logger.info("%s shows the same images as another VRT, so it is skipped.", path)
                repeated.add(path)
            elif whole:
                logger.info(
                    "%s covers %d of the other images, so they are skipped.", path, len(whole)
                )
                repeated |= whole
    return {given[path] for path in repeated}


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def _shows_whole(mosaic: Raster, path: Path) -> bool:
    with Raster(path) as source:
        corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1.0]]) * (source.width, source.height)
        inner, outer = source.georeference, mosaic.georeference
    if inner and outer:
        outline = np.array([shapely.multipoints(inner.to_map(corners))])
        points = shapely.get_coordinates(projected(outline, inner.crs, outer.crs))
        corners = outer.to_pixels(points)
    # Within the pixel or two that building or warping a mosaic rounds away.
    return bool(((corners >= -2) & (corners <= (mosaic.width + 2, mosaic.height + 2))).all())
