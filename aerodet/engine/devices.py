"""Building a model for its device."""

import logging
from collections.abc import Callable, Sequence

import torch
from detectron2 import modeling
from detectron2.config import CfgNode
from detectron2.structures import RotatedBoxes
from detectron2.utils import comm
from torch import nn

import aerodet.modeling.rotated_rcnn  # noqa: F401  (registers the baseline)
from aerodet.allocator import reuse_freed_memory
from aerodet.config import choice, defaults
from aerodet.engine.memory import enough_memory
from aerodet.engine.model_file import ModelFile
from aerodet.errors import AerodetError
from aerodet.formats.class_names import name_key
from aerodet.ops.accelerator import runs_triton

logger = logging.getLogger(__name__)

# On an H100, compiling IGOFormer breaks even after about 21,000 tiles of 1024 px in training, or
# 37,000 in prediction.
_BREAK_EVEN_PIXELS = 3e10


def build_model(cfg: CfgNode) -> nn.Module:
    """Detectron2's `build_model`, with plain messages for a wrong device or name."""
    name = cfg.MODEL.DEVICE
    present = ["cpu"] + ["cuda"] * torch.cuda.is_available()
    present += [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    if name not in present:
        raise AerodetError(f"There is no device '{name}'. This machine has: {', '.join(present)}.")
    registries = {
        cfg.MODEL.META_ARCHITECTURE: modeling.META_ARCH_REGISTRY,
        cfg.MODEL.BACKBONE.NAME: modeling.BACKBONE_REGISTRY,
    }
    for part, registry in registries.items():
        if part not in registry:
            raise AerodetError(f"'{part}' is not registered. Import the code that defines it.")
    box_type = getattr(
        modeling.META_ARCH_REGISTRY.get(cfg.MODEL.META_ARCHITECTURE), "box_type", None
    )
    if box_type and (box_type is RotatedBoxes) != cfg.MODEL.ORIENTED:
        raise AerodetError(
            f"{cfg.MODEL.META_ARCHITECTURE} needs MODEL.ORIENTED {not cfg.MODEL.ORIENTED}."
        )
    if name == "cpu":
        reuse_freed_memory()
    elif name != "cuda":
        if comm.get_world_size() > 1:
            raise AerodetError("With several processes, use the device 'cuda': each gets a GPU.")
        torch.cuda.set_device(name)
    torch.backends.cudnn.benchmark |= cfg.CUDNN_BENCHMARK
    cfg = cfg.clone()
    cfg.defrost()
    stock, ours = defaults()
    for name in "ROI_HEADS", "RETINANET":  # where Detectron2's own models read the class count
        is_set = stock[f"MODEL.{name}.NUM_CLASSES"] != cfg.MODEL[name].NUM_CLASSES
        if not is_set or ours["MODEL.NUM_CLASSES"] != cfg.MODEL.NUM_CLASSES:
            cfg.MODEL[name].NUM_CLASSES = cfg.MODEL.NUM_CLASSES
    with enough_memory("The model's weights do not fit. Is another program using the device?"):
        return modeling.build_model(cfg)


def model_from_file(
    cfg: CfgNode, file: ModelFile, classes: Sequence[str], build: Callable[[CfgNode], nn.Module]
) -> nn.Module:
    """Build a model with a file's weights. The weights of new `classes` are initialised."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.WEIGHTS = str(file.path)  # so that no backbone weights are fetched
    model = build(cfg)
    known = {name_key(name): row for row, name in enumerate(file.classes)}
    rows = {row: known[key] for row, key in enumerate(map(name_key, classes)) if key in known}
    reset = file.load_into(model, None if file.classes == list(classes) else rows, fine_tuning=True)
    if reset and (new := [name for row, name in enumerate(classes) if row not in rows]):
        logger.info("For %s, these layers are reinitialised: %s.", ", ".join(new), ", ".join(reset))
    return model


def compiler_for(cfg: CfgNode, tiles: float) -> str | None:
    """Return the backend to compile with for a job of this many tiles, or None.

    On a CPU the compiled regions are slower than oneDNN's operators.
    """
    when = choice("MODEL.COMPILE", cfg.MODEL.COMPILE, ("auto", "always", "never"))
    worthwhile = cfg.MODEL.FAST_PATH and tiles * cfg.TILES.SIZE**2 >= _BREAK_EVEN_PIXELS
    automatic = when == "auto" and worthwhile and runs_triton(torch.device(cfg.MODEL.DEVICE))
    return "inductor" if automatic or when == "always" else None
