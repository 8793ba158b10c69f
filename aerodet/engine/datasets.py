"""Setting a config's data sets from a folder or a registered name."""

from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from aerodet.data import layouts
from aerodet.data.benchmarks import get_benchmark
from aerodet.data.catalog import load_split, register
from aerodet.engine.model_file import ModelFile
from aerodet.engine.stock import set_box_type
from aerodet.errors import AerodetError
from aerodet.formats.choices import LabelOptions
from aerodet.formats.headings import check_fronts
from aerodet.formats.records import Split
from aerodet.formats.sources import HORIZONTAL, ORIENTED, without_unlabelled
from aerodet.planning.training_data import TrainingData, as_whole_scenes, prepare


def label_kind(cfg: CfgNode) -> str:
    """Return the kind of label that suits a model."""
    set_box_type(cfg)
    return ORIENTED if cfg.MODEL.ORIENTED else HORIZONTAL


def use_folder(cfg: CfgNode, folder: Path, format: str | None = None) -> None:
    """Set DATASETS.TRAIN and TEST to a folder's whole images."""
    options = LabelOptions(format, heading=cfg.MODEL.HEADING)
    splits = _read_splits(cfg, folder, options)
    register_splits(cfg, folder.resolve().name, as_whole_scenes(*splits))


def use_data(
    cfg: CfgNode, data: str, options: LabelOptions, checkpoint: ModelFile | None, keep_test: bool
) -> TrainingData:
    """Set the config's data sets to a folder's labelled areas, or to a registered name.

    With `keep_test`, a benchmark's own test split does not replace DATASETS.TEST.
    """
    if data in DatasetCatalog and not Path(data).exists():
        if options.area:
            raise AerodetError(
                f"--area needs a folder of rasters, but {data} is a registered name."
            )
        cfg.DATASETS.TRAIN, benchmark = (data,), get_benchmark(data)
        if benchmark and benchmark.scored_on and not keep_test:
            cfg.DATASETS.TEST = (benchmark.scored_on,)
        splits = TrainingData(load_split(data), next(map(load_split, cfg.DATASETS.TEST), None))
        cfg.TEST.HELD_OUT_FROM, cfg.TEST.PROVENANCE = "", splits.provenance
        return splits
    train, val = _read_splits(cfg, Path(data), options)
    state = checkpoint.state if checkpoint else {}
    if checkpoint:
        earlier = state.get("earlier", "")
    else:
        weights = Path(cfg.MODEL.WEIGHTS)
        ours = cfg.MODEL.WEIGHTS and (weights.is_dir() or weights.suffix == ".safetensors")
        earlier = ModelFile.open(weights).config.get("TEST.PROVENANCE", "") if ours else ""
    if checkpoint and not state:  # the run was started through `use_folder`
        splits = as_whole_scenes(train, val)
    else:
        splits = prepare(
            without_unlabelled(train), val, options.area, planned=cfg.PLAN, earlier=earlier
        )
        splits = splits.with_background(state.get("background", {}) if splits.presumed else {})
        if checkpoint and splits.provenance != checkpoint.config["TEST.PROVENANCE"]:
            raise AerodetError(
                f"{checkpoint.path.parent} cannot be resumed: the images, the labels or the area "
                "are not those that it began with."
            )
    register_splits(cfg, Path(data).resolve().name, splits)
    return splits


def _read_splits(cfg: CfgNode, folder: Path, options: LabelOptions) -> tuple[Split, Split | None]:
    train, val = layouts.training_splits(folder, kind=label_kind(cfg), options=options)
    if options.heading:
        check_fronts(Split([*train.images, *(val.images if val else [])]), folder)
    return train, val


def register_splits(cfg: CfgNode, name: str, splits: TrainingData) -> None:
    """Register `name/train` and any `name/val` in Detectron2's catalog, and name them in `cfg`."""
    register(f"{name}/train", lambda: splits.train)
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (f"{name}/train",), ()
    if val := splits.val:
        register(f"{name}/val", lambda: val)
        cfg.DATASETS.TEST = (f"{name}/val",)
    cfg.TEST.HELD_OUT_FROM, cfg.TEST.PROVENANCE = splits.held_out_from, splits.provenance
