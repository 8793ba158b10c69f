"""From a labelled tile to a model's input. Unlike Detectron2's mapper, it keeps the angles."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import rasterio.features
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import transforms as T

from aerodet.config import choice, positive
from aerodet.data.augmentation import build_augmentations
from aerodet.data.catalog import Record, to_instances
from aerodet.data.cutting import RULES, Tile, keep_visible
from aerodet.data.mosaic import mosaic
from aerodet.data.tile_cache import TileCache
from aerodet.geometry.boxes import Floats, envelopes, envelopes_to_corners
from aerodet.geometry.objects import Objects
from aerodet.geometry.polygons import visible_fractions
from aerodet.scenes.bands import check_bands
from aerodet.scenes.raster import Pixels
from aerodet.scenes.scene import Scene


def raster_options(cfg: CfgNode) -> dict[str, Any]:
    """Return the arguments of `Raster` under which a model sees its images."""
    choice("INPUT.FORMAT", cfg.INPUT.FORMAT, ("RGB",))
    values = tuple(cfg.INPUT.VALUE_RANGE)
    check_bands(cfg.INPUT.BANDS, values)
    return {"bands": tuple(cfg.INPUT.BANDS), "value_range": values or None}


def to_tensor(pixels: Pixels) -> torch.Tensor:
    """Return (channels, H, W) uint8 that is still channels-last in memory."""
    return torch.from_numpy(np.require(pixels, requirements=["C", "W"])).permute(2, 0, 1)


class TileMapper:
    """Reads a tile, applies any of Detectron2's augmentations and returns its `instances`."""

    @configurable
    def __init__(
        self,
        *,
        classes: Sequence[str],
        augmentations: Sequence[T.Augmentation | T.Transform] = (),
        oriented: bool = True,
        cut_objects: str = "clip",
        reading: dict[str, Any] | None = None,
        scale: float = 1,
        round_objects: bool = False,
        heading: bool = False,
    ) -> None:
        self.classes, self.cut_objects, self.reading = classes, cut_objects, reading or {}
        self.oriented, self.scale, self.round_objects = oriented, scale, round_objects
        self.heading = heading
        self._scenes: dict[str, Scene] = {}
        self.cache: TileCache | None = None
        self.augmentations = [T.AugmentationList([step]) for step in augmentations]

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "augmentations": build_augmentations(cfg),
            "oriented": cfg.MODEL.ORIENTED,
            "heading": cfg.MODEL.HEADING,
            "cut_objects": choice("TILES.CUT_OBJECTS", cfg.TILES.CUT_OBJECTS, RULES),
            "reading": raster_options(cfg),
            "round_objects": cfg.INPUT.TURNS == "round",
            "scale": positive("INPUT.SCALE", cfg.INPUT.SCALE),
        }

    def __call__(self, tile: Tile) -> Record:
        parts = enumerate((tile, *tile.partners))
        samples = (self.augment(*self._sample(part), focus=number > 0) for number, part in parts)
        pixels, objects = mosaic(samples, self.cut_objects) if tile.partners else next(samples)
        instances = to_instances(
            objects, self.classes, (pixels.shape[0], pixels.shape[1]), self.oriented, self.heading
        )
        return {"file_name": tile.file_name, "image": to_tensor(pixels), "instances": instances}

    def _sample(self, tile: Tile) -> tuple[Pixels, Objects]:
        """Return a tile's pixels and labels at the model's scale."""
        pixels = self.cache.get(tile, self._read) if self.cache else self._read(tile)
        zoom = np.divide(pixels.shape[1::-1], (tile.window.width, tile.window.height))
        return pixels, tile.objects.with_corners(tile.objects.corners * zoom)

    def _read(self, tile: Tile) -> Pixels:
        if tile.file_name not in self._scenes:
            self._scenes[tile.file_name] = Scene.of(tile.file_name)
        with self._scenes[tile.file_name].open(**self.reading) as reader:
            pixels = reader.read(tile.window, 1 / self.scale)
        if tile.area is not None:
            grid = rasterio.Affine.scale(1 / self.scale)
            pixels[rasterio.features.geometry_mask([tile.area], pixels.shape[:2], grid)] = 0
        return pixels

    def augment(
        self, pixels: Pixels, objects: Objects, focus: bool = False
    ) -> tuple[Pixels, Objects]:
        """Transform an image and its labels. Labels that a step cuts follow the tiles' rule.

        With `focus`, the steps are given the labels' boxes, so that a crop can keep one in view.
        """
        for augmentation in self.augmentations:
            before = visible_fractions(objects.corners, _bounds(pixels))
            boxes = envelopes(objects.corners) if focus else None
            sample = T.AugInput(np.require(pixels, requirements="W"), boxes=boxes)
            points = augmentation(sample).apply_coords(objects.corners.reshape(-1, 2).copy())
            pixels, objects = sample.image, objects.with_corners(points.reshape(-1, 4, 2))
            if self.round_objects:
                objects = objects.with_corners(_around_ellipses(objects.corners))
            cut = visible_fractions(objects.corners, _bounds(pixels)) < before - 1e-6
            if cut.any():
                pieces = keep_visible(objects[cut], _bounds(pixels), self.cut_objects)
                objects = Objects.concatenate([objects[~cut], pieces])
        return pixels, objects


def _around_ellipses(corners: Floats) -> Floats:
    """Return the horizontal boxes around the ellipses that fill oriented boxes."""
    centres = corners.mean(1)
    reach = np.hypot(corners[:, 1] - corners[:, 0], corners[:, 3] - corners[:, 0]) / 2
    return envelopes_to_corners(np.hstack([centres - reach, centres + reach]))


def _bounds(pixels: Pixels) -> tuple[int, int, int, int]:
    return 0, 0, pixels.shape[1], pixels.shape[0]
