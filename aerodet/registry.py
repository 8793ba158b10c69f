"""Where detectors and box distances register themselves, from this package or from another."""

from collections.abc import Callable, Mapping
from os import PathLike
from types import MappingProxyType

from detectron2.config import CfgNode
from detectron2.utils.registry import Registry

DETECTORS: dict[str, Callable[[CfgNode], None]] = {}
"""By meta-architecture, the function that adds its config keys."""

MODELS: dict[str, str | PathLike[str]] = {}
"""By model name, its config: an absolute path, or one within aerodet's own `configs`."""

BOX_DISTANCE_REGISTRY = Registry("BOX_DISTANCE")
"""What MODEL.BOX_LOSS and MODEL.BOX_COST may name.

An entry is called with the config. It returns a function of predicted and true boxes (..., D) that
broadcast, which gives their distances (...). IGOFormer's boxes are (cx, cy, w, h, degrees) in
pixels, and QO-DETR's are (cx, cy, w, h) as fractions of the padded input's size.
"""


def register_detector(
    meta_architecture: str,
    add_config: Callable[[CfgNode], None],
    models: Mapping[str, str | PathLike[str]] = MappingProxyType({}),
) -> None:
    """Make a detector's config keys and model names known to `get_config`, `train` and `load`.

    Its class goes in Detectron2's `META_ARCH_REGISTRY`, as usual.
    """
    DETECTORS[meta_architecture] = add_config
    MODELS.update(models)
