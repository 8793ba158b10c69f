"""The training batches. Batch i depends on the seed and on i alone, so a run resumes exactly."""

from collections.abc import Callable, Generator, Sequence
from functools import lru_cache

import numpy as np
import shapely
from detectron2.config import CfgNode
from detectron2.utils import comm
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from aerodet.config import choice, positive
from aerodet.data.catalog import Record, load_dataset, load_split, record_objects
from aerodet.data.cutting import RULES, Tile, cut_scene
from aerodet.data.mapper import TileMapper
from aerodet.data.mosaic import MAX_PIECES, partner_chances
from aerodet.data.tile_cache import TileCache
from aerodet.data.workers import prepare_workers, start_worker
from aerodet.errors import AerodetError
from aerodet.formats.headings import refuse_upright
from aerodet.geometry.objects import Objects
from aerodet.scenes.bands import channel_count
from aerodet.scenes.scene import Scene
from aerodet.scenes.tiles import check_tiling
from aerodet.scenes.training_range import learn_value_range

# Mosaics stop after this fraction of a run, so that its confidences suit whole scenes.
_MOSAIC_FRACTION = 0.85
# With INPUT.WARP, samples are cropped from windows this many times as wide as a tile.
WARP_CONTEXT = 1.5


def training_tiles(cfg: CfgNode) -> tuple[list[Tile], list[str]]:
    """Return the tiles of all of DATASETS.TRAIN, and their classes."""
    if not cfg.DATASETS.TRAIN:
        raise AerodetError("DATASETS.TRAIN names no data set.")
    rule = choice("TILES.CUT_OBJECTS", cfg.TILES.CUT_OBJECTS, RULES)
    check_tiling(cfg.TILES.SIZE, cfg.TILES.OVERLAP)
    zoom = (WARP_CONTEXT if cfg.INPUT.WARP else 1) / positive("INPUT.SCALE", cfg.INPUT.SCALE)
    side = max(2, round(cfg.TILES.SIZE * zoom))
    overlap = min(round(cfg.TILES.OVERLAP * zoom), side - 1)
    tiles: list[Tile] = []
    classes: list[str] = []
    for name in cfg.DATASETS.TRAIN:
        records, names = load_dataset(name)
        classes += [name for name in names if name not in classes]
        for record in records:
            tiles += _cut(record, record_objects(record, names), side, overlap, rule)
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        tiles = [tile for tile in tiles if len(tile.objects)]
    if not tiles or not classes:
        raise AerodetError(f"{', '.join(cfg.DATASETS.TRAIN)}: there is nothing to train on.")
    if cfg.MODEL.HEADING:
        refuse_upright([tile.objects.corners for tile in tiles], ", ".join(cfg.DATASETS.TRAIN))
    return tiles, classes


def _cut(record: Record, objects: Objects, side: int, overlap: int, rule: str) -> list[Tile]:
    """Cut an image on its scene's grid, whose pixels are square on the ground."""
    size, area = (record["width"], record["height"]), record.get("labelled_area")
    if record.get("resolution", True):  # None says that there is no georeference
        scene = Scene.of(record["file_name"])
        size, area = (scene.width, scene.height), shapely.transform(area, scene.from_raster)
        objects = objects.with_corners(scene.from_raster(objects.corners))
    return cut_scene(record["file_name"], size, objects, side, overlap, rule, area)


def training_range(cfg: CfgNode) -> tuple[float, ...]:
    """Return the value ranges for the 16-bit and float rasters of DATASETS.TRAIN, if it has any."""
    images = (image for name in cfg.DATASETS.TRAIN for image in load_split(name).images)
    parts = ((image.path, image.objects.corners, image.area) for image in images)
    return tuple(learn_value_range(parts, tuple(cfg.INPUT.BANDS)) or ())


def training_resolution(cfg: CfgNode) -> tuple[float, ...]:
    """Return the least and most metres per pixel in DATASETS.TRAIN, if every image has one."""
    sizes = [r.get("resolution") for name in cfg.DATASETS.TRAIN for r in load_dataset(name)[0]]
    known = [float(f"{size:.6g}") for size in sizes if size]
    return (min(known), max(known)) if len(known) == len(sizes) else ()


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)


class _Samples(Dataset):
    """Item n is the n-th sample of the whole run, through all its epochs."""

    def __init__(
        self, cfg: CfgNode, tiles: Sequence[Tile], mapper: Callable[[Tile], Record]
    ) -> None:
        self.tiles, self.mapper, self.seed = tiles, mapper, cfg.SEED
        self.mosaic_chance = cfg.INPUT.MOSAIC
        self.mosaics_end = _MOSAIC_FRACTION * cfg.SOLVER.MAX_ITER * cfg.SOLVER.IMS_PER_BATCH
        # With INPUT.WARP, at most half of the samples start from a tile without objects.
        empty = sum(not len(tile.objects) for tile in tiles) / len(tiles) if cfg.INPUT.WARP else 0
        self.skip_chance = 1 - 0.5 / empty if empty > 0.5 else 0
        if self.mosaic_chance or cfg.INPUT.WARP:
            self.partner_chances = chances = partner_chances(tiles)
            if isinstance(mapper, TileMapper):
                # A run on few tiles reads each of them many times, the empty ones too.
                often = (tiles[n] for n in np.argsort(-chances) if chances[n] or cfg.INPUT.WARP)
                mapper.cache = TileCache(often, mapper.scale, channel_count(cfg.INPUT.BANDS))

    def __getitem__(self, number: int) -> Record | AerodetError:
        epoch, position = divmod(number, len(self.tiles))
        np.random.seed([self.seed, number])  # Detectron2's augmentations draw from this generator
        tile = self.tiles[_epoch_order(self.seed, epoch, len(self.tiles))[position]]
        if self.skip_chance and not len(tile.objects) and np.random.rand() < self.skip_chance:
            tile = self.tiles[np.random.choice(len(self.tiles), p=self.partner_chances)]
        if (
            self.mosaic_chance
            and number < self.mosaics_end
            and np.random.rand() < self.mosaic_chance
        ):
            rows = np.random.choice(len(self.tiles), MAX_PIECES - 1, p=self.partner_chances)
            tile = tile._replace(partners=tuple(self.tiles[row] for row in rows))
        try:
            return self.mapper(tile)
        except AerodetError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback


def training_batches(
    cfg: CfgNode, tiles: Sequence[Tile], mapper: Callable[[Tile], Record], start: int
) -> Generator[list[Record]]:
    """Yield this process's share of the batches from iteration `start` to SOLVER.MAX_ITER."""
    size, processes = cfg.SOLVER.IMS_PER_BATCH, comm.get_world_size()
    workers = prepare_workers(cfg)
    loader = DataLoader(
        _Samples(cfg, tiles, mapper),
        batch_size=size // processes,
        sampler=range(start * size + comm.get_rank(), cfg.SOLVER.MAX_ITER * size, processes),
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
        collate_fn=list,
        worker_init_fn=start_worker,
        pin_memory=cfg.MODEL.DEVICE.startswith("cuda"),
    )
    for batch in loader:
        for sample in batch:
            if isinstance(sample, AerodetError):
                raise sample
        yield batch
