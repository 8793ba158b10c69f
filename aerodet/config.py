"""The config keys that all models share, and reading configs without running code."""

import logging
import os
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.utils.file_io import PathManager

from aerodet.config_values import (
    choice,
    converted,
    flatten,
    fraction,
    locate,
    merge_overrides,
    positive,
    set_key,
    unknown_key,
)
from aerodet.errors import AerodetError
from aerodet.files import MAX_YAML_BYTES, checked_path, parse_yaml, read_text

__all__ = [
    "CONFIGS",
    "add_aerodet_config",
    "choice",
    "defaults",
    "flatten",
    "fraction",
    "merge_file",
    "merge_overrides",
    "positive",
    "set_key",
    "warn_if_set",
]

logger = logging.getLogger(__name__)

CONFIGS = Path(__file__).parent / "configs"

# Otherwise iopath prints a traceback from its telemetry when Detectron2 first opens a file.
PathManager.set_logging(False)


def add_aerodet_config(cfg: CfgNode) -> None:
    """Add the shared keys, and replace those of Detectron2's defaults that suit only COCO."""
    if "TILES" in cfg:
        return
    gpu = torch.cuda.is_available()
    cfg.SEED = 0
    # The model name that the config came from, if any. A run resumes only under that name.
    cfg.RECIPE = ""
    # `aerodet train` fits the settings of our recipes to the data, unless this is False.
    cfg.PLAN = True

    cfg.MODEL.DEVICE = "cuda" if gpu else "cpu"
    # False selects the plain path: the tests' reference, and the baseline for speed.
    cfg.MODEL.FAST_PATH = True
    # "bf16", "fp16", "fp32", or "auto": on the fast path, the first that the hardware has.
    cfg.MODEL.PRECISION = "auto"
    # "always", "never", or "auto": on a GPU's fast path, for jobs long enough to gain from it.
    cfg.MODEL.COMPILE = "auto"
    # Whether the model takes and gives oriented boxes, or horizontal ones.
    cfg.MODEL.ORIENTED = True
    # IGOFormer learns which side is an object's front, from the labels' first sides.
    cfg.MODEL.HEADING = False
    # Training sets this from the data set.
    cfg.MODEL.NUM_CLASSES = 15
    # The most objects that the model can detect in one tile.
    cfg.MODEL.NUM_QUERIES = 500
    # Names in `aerodet.registry.BOX_DISTANCE_REGISTRY`, which replace the model's own box distance
    # in its loss and in its matching cost.
    cfg.MODEL.BOX_LOSS = ""
    cfg.MODEL.BOX_COST = ""
    # If unchanged, these are replaced by the values that a timm backbone was pretrained with.
    cfg.MODEL.PIXEL_MEAN = [123.675, 116.28, 103.53]
    cfg.MODEL.PIXEL_STD = [58.395, 57.12, 57.375]

    cfg.MODEL.TIMM = CfgNode()
    cfg.MODEL.TIMM.NAME = "resnet50.tv_in1k"
    # "pretrained" fetches NAME's weights from the Hugging Face hub, "" leaves them random, and
    # anything else is a file. Not used when MODEL.WEIGHTS is set.
    cfg.MODEL.TIMM.WEIGHTS = "pretrained"
    cfg.MODEL.TIMM.FREEZE_NORMS = True
    # Keep only this many leading blocks of a MobileNet or an EfficientNet. 0 keeps all.
    cfg.MODEL.TIMM.NUM_BLOCKS = 0
    # Prune the stem of MobileNetV4-Conv-S to this many channels. 0 keeps all 32.
    cfg.MODEL.TIMM.STEM_CHANNELS = 0

    cfg.TILES = CfgNode()
    cfg.TILES.SIZE = 1024
    cfg.TILES.OVERLAP = 200
    # Labels that a tile cuts: "clip" refits the visible piece, "mmrotate" keeps the whole box if
    # 70% of it shows.
    cfg.TILES.CUT_OBJECTS = "clip"
    # "seams" compares only boxes from different tiles; "nms" suppresses at NMS_IOU.
    cfg.TILES.MERGE = "seams"
    cfg.TILES.NMS_IOU = 0.1
    # Predict a tile again, in overlapping quarters, if it uses all its queries.
    cfg.TILES.SUBDIVIDE = True

    cfg.INPUT.FORMAT = "RGB"
    # Detectron2's `DefaultPredictor` and test loader then leave an image at its own size.
    cfg.INPUT.MIN_SIZE_TEST = 0
    # The raster bands to use, from 1: red, green, blue and any extra ones, or grey and one extra.
    # Empty follows each file's own tags.
    cfg.INPUT.BANDS = ()
    # The raster values that become 0 and 255: two for all bands, or two for each. If it is empty,
    # training fills it in for rasters that are not 8-bit.
    cfg.INPUT.VALUE_RANGE = ()
    # The range of ground resolutions in the training data, in metres per pixel. Training fills it
    # in for georeferenced rasters; prediction resamples georeferenced scenes into this range.
    cfg.INPUT.RESOLUTION = ()
    # Every image is resized by this factor, in training and in prediction.
    cfg.INPUT.SCALE = 1.0
    # Training applies one of these flips, or none, with equal probability.
    cfg.INPUT.FLIPS = ("horizontal", "vertical", "diagonal")
    # Random rotation: "none", "quarter" for multiples of 90°, "any", or "round": any angle, for
    # horizontal boxes of round objects, which stay tight around them.
    cfg.INPUT.TURNS = "none"
    # Training tiles are resized by a factor from this range.
    cfg.INPUT.SCALE_RANGE = (1.0, 1.0)
    # Scale and rotate in one step, and crop to the tile's size from a larger part of the scene.
    # Samples then all have one shape, and few empty corners.
    cfg.INPUT.WARP = False
    # Brightness, contrast and saturation change by up to about this fraction.
    cfg.INPUT.COLOR_JITTER = 0.0
    # The probability that a sample is a mosaic of several tiles, until near the run's end.
    cfg.INPUT.MOSAIC = 0.0

    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False
    cfg.DATALOADER.NUM_WORKERS = min(8, (os.cpu_count() or 2) // 2) if gpu else 0

    cfg.SOLVER.IMS_PER_BATCH = 8
    # Gradient accumulation: a process runs its part of the batch in passes of this many tiles, to
    # save memory. The gradient is the same. 0 takes as many as fit.
    cfg.SOLVER.IMS_PER_PASS = 0
    # "adamw"; "muon": Muon for the hidden matrices, and AdamW for the rest; "sgd": Detectron2's
    # optimiser; or "auto": "sgd" for Detectron2's own models, and otherwise "adamw".
    cfg.SOLVER.ALGORITHM = "auto"
    cfg.SOLVER.BASE_LR = 1e-4
    cfg.SOLVER.BACKBONE_LR_FACTOR = 1.0
    # Global gradient-norm clipping; 0 for none.
    cfg.SOLVER.CLIP_NORM = 1.0
    # EPOCHS sets the schedule's length unless MAX_ITER is set. The learning rate drops by GAMMA at
    # the fractions DECAY_AT of it unless STEPS is set. The warm-up takes at most a tenth of it.
    cfg.SOLVER.EPOCHS = 12.0
    cfg.SOLVER.MAX_ITER = 0
    cfg.SOLVER.DECAY_AT = (24 / 36, 33 / 36)
    cfg.SOLVER.STEPS = ()
    cfg.SOLVER.WARMUP_ITERS = 500
    # Save an exponential moving average (EMA) of the weights, over about this last fraction of the
    # steps; 0 for none.
    cfg.SOLVER.AVERAGE_OVER = 0.0
    cfg.SOLVER.CHECKPOINT_PERIOD = 500

    # False lets a query give one detection per class, as in the papers.
    cfg.TEST.BEST_CLASS_ONLY = True
    # Round an oriented model's angles to multiples of 90°, for one trained on horizontal boxes.
    cfg.TEST.UPRIGHT_BOXES = False
    # The IoU threshold of per-class NMS within a tile.
    # Real neighbours do not overlap so much. 1 keeps all, as the papers do.
    cfg.TEST.DUPLICATE_IOU = 0.7
    # Predict a scene in tiles of up to this size, so that less of it lies in overlaps.
    cfg.TEST.MAX_TILE = 0
    # IGOFormer predicts with MODEL.NUM_QUERIES for each square of this side, so a larger tile gets
    # queries in proportion to its area, up to DETECTIONS_PER_IMAGE. With 0, none gets more.
    cfg.TEST.QUERY_TILE = 0
    # Per tile.
    cfg.TEST.DETECTIONS_PER_IMAGE = 500
    cfg.TEST.MIN_SCORE = 0.01
    # Fitted to held-out data by training: the minimum confidence of each class, in the classes'
    # order, and the 95% interval of the total count's relative error at those thresholds.
    cfg.TEST.THRESHOLDS = ()
    cfg.TEST.COUNT_ERROR = ()
    # The lowest and highest factor on the thresholds that keep the held-out count in that interval.
    cfg.TEST.THRESHOLD_RANGE = (1.0, 1.0)
    # Each scene is predicted once per scale, and the results are merged.
    cfg.TEST.SCALES = (1.0,)
    # Tiles per step; 0 chooses a number for the device.
    cfg.TEST.BATCH = 0
    # Training on a folder fills this in: a digest of its train and val images together. If those
    # are what `evaluate` is given, as for a folder without splits, it scores the held-out ones.
    cfg.TEST.HELD_OUT_FROM = ""
    # Training fills this in: `aerodet.data.provenance` describes what was trained on and held out.
    cfg.TEST.PROVENANCE = ""
    # Empty takes the data set's own protocol, or else "default".
    cfg.TEST.PROTOCOL = ""


@cache
def defaults() -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Return Detectron2's defaults and aerodet's, by dotted key."""
    add_aerodet_config(ours := get_cfg())
    return dict(flatten(get_cfg())), dict(flatten(ours))


def warn_if_set(cfg: CfgNode, replacements: Mapping[str, str]) -> None:
    """Warn of unused keys, given by their prefixes, that differ from their defaults."""
    for prefix, replacement in replacements.items():
        keys = [
            key
            for key, value in flatten(cfg)
            if key.startswith(prefix) and all(value != known.get(key) for known in defaults())
        ]
        if keys:
            logger.warning("Setting %s has no effect here. Use %s.", ", ".join(keys), replacement)


# The most files in one config, counting a base each time that it is named.
_MAX_FILES = 100


def merge_file(cfg: CfgNode, path: Path) -> None:
    """Merge a YAML file, after the one or more files that it names as `_BASE_`.

    A base is looked for beside the file, then among the configs that ship with aerodet.
    """
    for file, values in _with_bases(path, (), []):
        try:
            for key, value in flatten(values):
                _merge_key(cfg, key, value)
        except AerodetError as error:
            raise AerodetError(f"{file}: {error}") from None


def _merge_key(cfg: CfgNode, key: str, value: Any) -> None:
    """Leave the merging to yacs, so that its deprecated keys and open nodes work as usual."""
    node, leaf = locate(cfg, key)
    if isinstance(node.get(leaf), dict):
        raise unknown_key(cfg, key)
    if leaf in node:
        value = converted(key, node[leaf], value)
        value = repr(value) if isinstance(value, str) else value  # or yacs would parse it again
    for name in reversed(key.split(".")):
        value = {name: value}
    try:
        cfg.merge_from_other_cfg(CfgNode(value))
    except (KeyError, ValueError, TypeError, AssertionError, RecursionError, MemoryError):
        raise unknown_key(cfg, key) from None


def _with_bases(
    path: Path, including: tuple[Path, ...], opened: list[Path]
) -> Iterator[tuple[Path, dict[Any, Any]]]:
    """Yield each file with its keys, in the order of merging, and add it to `opened`."""
    opened.append(path)
    if len(opened) > _MAX_FILES:
        raise AerodetError(f"{opened[0]}: with its bases, is over the limit of {_MAX_FILES} files.")
    values = parse_yaml(read_text(path, MAX_YAML_BYTES), path)
    if path.resolve() in including:
        raise AerodetError(f"{path}: is its own _BASE_.")
    if not isinstance(values, dict):
        raise AerodetError(f"{path}: holds no config keys.")
    bases = values.pop("_BASE_", [])
    for base in map(str, bases if isinstance(bases, list) else [bases]):
        try:
            checked_path(base)
        except AerodetError as error:
            raise AerodetError(f"{path}: the _BASE_ {error}") from None
        shipped = not (path.parent / base).exists() and (CONFIGS / base).exists()
        file = (CONFIGS if shipped else path.parent) / base
        yield from _with_bases(file, (*including, path.resolve()), opened)
    yield path, values
