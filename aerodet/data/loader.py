"""The training batches. Batch i depends on the seed and on i alone, so a run resumes exactly."""

import signal
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from aerodet.config import choice
from aerodet.data.catalog import Record, load_dataset, record_objects
from aerodet.data.cutting import RULES, Tile, cut_scene
from aerodet.errors import AerodetError


def training_tiles(cfg: CfgNode) -> tuple[list[Tile], list[str]]:
    """Return the tiles of all of DATASETS.TRAIN, and their classes."""
    if not cfg.DATASETS.TRAIN:
        raise AerodetError("DATASETS.TRAIN names no data set.")
    rule = choice("TILES.CUT_OBJECTS", cfg.TILES.CUT_OBJECTS, RULES)
    tiles: list[Tile] = []
    classes: list[str] = []
    for name in cfg.DATASETS.TRAIN:
        records, names = load_dataset(name)
        classes += [name for name in names if name not in classes]
        for record in records:
            size, objects = (record["width"], record["height"]), record_objects(record, names)
            tiles += cut_scene(
                record["file_name"], size, objects, cfg.TILES.SIZE, cfg.TILES.OVERLAP, rule
            )
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        tiles = [tile for tile in tiles if len(tile.objects)]
    if not tiles or not classes:
        raise AerodetError(f"{', '.join(cfg.DATASETS.TRAIN)}: there is nothing to train on.")
    return tiles, classes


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

    def __init__(self, tiles: Sequence[Tile], mapper: Callable[[Tile], Record], seed: int) -> None:
        self.tiles, self.mapper, self.seed = tiles, mapper, seed

    def __getitem__(self, number: int) -> Record | AerodetError:
        epoch, place = divmod(number, len(self.tiles))
        np.random.seed([self.seed, number])  # Detectron2's augmentations draw from this generator
        try:
            return self.mapper(self.tiles[_epoch_order(self.seed, epoch, len(self.tiles))[place]])
        except AerodetError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback


def _leave_interrupts_to_the_trainer(_: int) -> None:
    """Ctrl-C reaches the workers too, but the step that is under way still needs its batch."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def training_batches(
    cfg: CfgNode, tiles: Sequence[Tile], mapper: Callable[[Tile], Record], start: int
) -> Iterator[list[Record]]:
    """Yield this process's share of the batches from iteration `start` to SOLVER.MAX_ITER."""
    size, processes = cfg.SOLVER.IMS_PER_BATCH, comm.get_world_size()
    loader = DataLoader(
        _Samples(tiles, mapper, cfg.SEED),
        batch_size=size // processes,
        sampler=range(start * size + comm.get_rank(), cfg.SOLVER.MAX_ITER * size, processes),
        num_workers=cfg.DATALOADER.NUM_WORKERS,
        collate_fn=list,
        worker_init_fn=_leave_interrupts_to_the_trainer,
        pin_memory=cfg.MODEL.DEVICE.startswith("cuda"),
    )
    for batch in loader:
        for sample in batch:
            if isinstance(sample, AerodetError):
                raise sample
        yield batch
