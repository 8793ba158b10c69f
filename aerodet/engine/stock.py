"""Between aerodet's configs and stock Detectron2: its own models, its defaults and its loader."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import META_ARCH_REGISTRY

from aerodet.config import add_aerodet_config, defaults, flatten, set_key
from aerodet.config_values import choice, locate
from aerodet.errors import AerodetError
from aerodet.modeling.backbone import pixel_statistics
from aerodet.registry import DETECTORS
from aerodet.scenes.bands import EXTRA_MEAN, EXTRA_STD, channel_count

logger = logging.getLogger(__name__)

_PIXEL_KEYS = "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD", "INPUT.FORMAT"


def with_aerodet_keys(cfg: CfgNode) -> CfgNode:
    """Return an unfrozen copy with the shared keys. The values that it has already stay."""

    def fill(node: CfgNode, complete: CfgNode) -> None:
        for name, value in complete.items():
            if isinstance(node.setdefault(name, value), CfgNode):
                fill(node[name], value)

    add_aerodet_config(complete := get_cfg())
    fill(cfg := cfg.clone(), complete)
    cfg.defrost()
    return cfg


def is_stock(cfg: CfgNode) -> bool:
    """Whether the model is one of Detectron2's, or a subclass that states no `box_type`."""
    model = _model_class(cfg)
    return _is_detectron2s(model) and not hasattr(model, "box_type")


def set_box_type(cfg: CfgNode) -> None:
    """A stock model's boxes are of the same type as its anchors."""
    if is_stock(cfg):
        cfg.MODEL.ORIENTED = "Rotated" in cfg.MODEL.ANCHOR_GENERATOR.NAME


def check_heading(cfg: CfgNode) -> None:
    """Refuse MODEL.HEADING for a model whose class does not state `learns_heading`."""
    if cfg.MODEL.HEADING and not getattr(_model_class(cfg), "learns_heading", False):
        raise AerodetError(
            f"{cfg.MODEL.META_ARCHITECTURE} cannot learn headings. Choose an igoformer model, or "
            "train without --heading and MODEL.HEADING."
        )
    if cfg.MODEL.HEADING and cfg.INPUT.TURNS == "round":
        raise AerodetError("INPUT.TURNS round makes boxes horizontal, so it loses their headings.")


def set_class_count(cfg: CfgNode, count: int) -> None:
    """Detectron2's own models read the number of classes from keys of their own."""
    cfg.MODEL.NUM_CLASSES = cfg.MODEL.ROI_HEADS.NUM_CLASSES = cfg.MODEL.RETINANET.NUM_CLASSES = (
        count
    )


def set_channel_count(cfg: CfgNode, bands: Sequence[int]) -> None:
    """Detectron2's backbones take as many channels as MODEL.PIXEL_MEAN has values."""
    count = channel_count(bands)
    for key, extra in ("PIXEL_MEAN", EXTRA_MEAN), ("PIXEL_STD", EXTRA_STD):
        cfg.MODEL[key] = [*cfg.MODEL[key], *[extra] * (count - 3)][:count]
    if count > 3:
        choice("With extra bands, INPUT.FORMAT", cfg.INPUT.FORMAT, ("RGB",))
        cfg.MODEL.BACKBONE.FREEZE_AT = 0  # or the stem could not learn to use them


def restore_stock_defaults(cfg: CfgNode, stored: Mapping[str, Any]) -> None:
    """Give a stock model its own box type, and any model the pixel format of its backbone.

    Detectron2's default format suits its Caffe-style ResNets, and aerodet's most of timm's.
    `stored` is the config in the model's weights, if they have one. It overrides the defaults.
    """
    set_box_type(cfg)
    (stock, ours), values, backbone = defaults(), dict(flatten(cfg)), cfg.MODEL.BACKBONE.NAME
    caffe = "resnet" in backbone and cfg.MODEL.RESNETS.STRIDE_IN_1X1
    right, wrong = (stock, ours) if caffe else (ours, stock)
    unsuited = (caffe or "timm" in backbone) and all(values[k] == wrong[k] for k in _PIXEL_KEYS)
    if is_stock(cfg) and unsuited:
        for key in _PIXEL_KEYS:
            set_key(cfg, key, stored.get(key, right[key]))
    values = dict(flatten(cfg))
    if "timm" in backbone and all(values[key] == ours[key] for key in _PIXEL_KEYS):
        pretrained = cfg.MODEL.TIMM.WEIGHTS and not cfg.MODEL.WEIGHTS
        known = stored or (pixel_statistics(cfg.MODEL.TIMM.NAME) if pretrained else {})
        for key in _PIXEL_KEYS:
            set_key(cfg, key, known.get(key, ours[key]))


def choose_optimizer(cfg: CfgNode, resumed: Mapping[str, Any]) -> None:
    """Replace SOLVER.ALGORITHM "auto". `resumed` is the config of the checkpoint, if any."""
    if cfg.SOLVER.ALGORITHM == "auto":
        cfg.SOLVER.ALGORITHM = resumed.get("SOLVER.ALGORITHM", "sgd" if is_stock(cfg) else "adamw")
        if (
            cfg.SOLVER.ALGORITHM == "sgd"
            and defaults()[1]["SOLVER.CLIP_NORM"] == cfg.SOLVER.CLIP_NORM
        ):
            cfg.SOLVER.CLIP_NORM = 0.0
            logger.info("This is one of Detectron2's models, so it trains with Detectron2's SGD.")


def drop_other_detectors(cfg: CfgNode) -> None:
    """Remove the other detectors' keys, so that a run's config loads with its own model's alone."""
    name = cfg.MODEL.META_ARCHITECTURE
    if name in DETECTORS or _is_detectron2s(_model_class(cfg)):
        for key in set().union(*map(_model_keys, DETECTORS)) - _model_keys(name):
            cfg.MODEL.pop(key, None)


def portable_config(cfg: CfgNode) -> CfgNode:
    """Return a copy whose dump `merge_from_file` reads back to the same values."""
    cfg = cfg.clone()
    for key, value in list(flatten(cfg)):
        # yacs reads a text such as "2024" or "{}" as a Python value, unless it is quoted twice.
        if isinstance(value, str) and CfgNode._decode_cfg_value(value) != value:
            node, leaf = locate(cfg, key)
            node[leaf] = repr(value)
    return cfg


def _model_keys(detector: str) -> set[str]:
    """Return what a detector adds to MODEL, besides the shared keys."""
    add_aerodet_config(cfg := get_cfg())
    shared = set(cfg.MODEL)
    DETECTORS.get(detector, add_aerodet_config)(cfg)
    return set(cfg.MODEL) - shared


def _model_class(cfg: CfgNode) -> Any:
    name = cfg.MODEL.META_ARCHITECTURE
    return META_ARCH_REGISTRY.get(name) if name in META_ARCH_REGISTRY else None


def _is_detectron2s(model: Any) -> bool:
    return any(base.__module__.startswith("detectron2.") for base in getattr(model, "__mro__", ()))
