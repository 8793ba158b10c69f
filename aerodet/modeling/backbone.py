"""timm's networks as Detectron2 backbones."""

import inspect
import logging
import textwrap
from pathlib import Path
from typing import Any

import timm
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor, nn

from aerodet.compiling import region
from aerodet.config import warn_if_set
from aerodet.errors import AerodetError
from aerodet.modeling.folding import fold_frozen_norms
from aerodet.modeling.fpn import FusedFPN, LightFPN
from aerodet.modeling.pruning import keep_blocks, prune_stem
from aerodet.ops.convolution import fuses

_STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}

# timm warns that a MobileNet's weights have a classifier, which a backbone has no use for.
logging.getLogger("timm.models._builder").addFilter(
    lambda record: not record.getMessage().startswith("Unexpected keys")
)


def pixel_statistics(name: str) -> dict[str, list[float]]:
    """Return the pixel mean and standard deviation of a timm network's pretraining."""
    try:
        pretraining: Any = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:  # building the backbone reports a wrong name
        return {}
    statistics = {"MODEL.PIXEL_MEAN": pretraining.mean, "MODEL.PIXEL_STD": pretraining.std}
    return {key: [round(255 * part, 4) for part in parts] for key, parts in statistics.items()}


def _check_weights(name: str, path: str) -> None:
    """Refuse a file that does not fit. timm would load what matches and leave the rest random."""
    network: Any = timm.create_model(name, num_classes=0)
    state = timm.models.load_state_dict(path)
    if rename := getattr(inspect.getmodule(network), "checkpoint_filter_fn", None):
        state = rename(state, network)
    missing, extra = network.load_state_dict(state, strict=False)
    extra = [key for key in extra if not key.startswith(network.pretrained_cfg["classifier"])]
    if missing or extra:
        raise ValueError(f"it lacks {missing[0]}." if missing else f"it also has {extra[0]}.")


def _create(name: str, weights: str) -> nn.Module:
    if ":" in name or not timm.is_model(name):
        raise AerodetError(f"MODEL.TIMM.NAME: timm has no model '{name}'.")
    from_file = weights not in ("", "pretrained")
    if from_file and not Path(weights).is_file():
        raise AerodetError(f"MODEL.TIMM.WEIGHTS: {weights}: no such file.")
    options: dict[str, Any] = {"features_only": True, "out_indices": (-4, -3, -2, -1)}
    if name.startswith("swin_"):
        # Take images of any size, and shift the windows of the last stage as of the others.
        options |= {"strict_img_size": False, "always_partition": True}
    try:
        if from_file:
            _check_weights(name, weights)
            options["pretrained_cfg_overlay"] = {"file": weights}
        return timm.create_model(name, pretrained=bool(weights), **options)
    except Exception as error:  # timm passes on whatever the hub or a file's reader raised
        raise AerodetError(
            f"Could not build the backbone {name} with the weights '{weights}': "
            f"{textwrap.shorten(str(error), 300)} Set MODEL.TIMM.WEIGHTS to a file with this "
            "backbone's weights, or to '' for random ones."
        ) from None


def _freeze(net: Any, depth: int) -> None:
    """Freeze the stem, which has depth 1, and the stages up to `depth`."""
    stages = [module.replace(".", "_") for module in net.feature_info.module_name()]
    reached = 1
    for name, child in net.named_children():
        if name == "blocks":  # a MobileNet's stages, of which several may have one stride
            ends = [0, *net.feature_info.get("stage")]
            child[: ends[min(max(depth - 1, 0), len(stages))]].requires_grad_(False)
            continue
        reached += name in stages
        if reached <= depth:
            child.requires_grad_(False)


def _add_channels(net: nn.Module, count: int) -> None:
    """Give the first convolution more inputs. Their weights are 0, so the output stays the same."""
    stem = next(part for part in net.modules() if isinstance(part, nn.Conv2d))
    stem.weight = nn.Parameter(nn.functional.pad(stem.weight.detach(), (0, 0, 0, 0, 0, count)))
    stem.in_channels += count


class TimmBackbone(Backbone):
    """A timm network that outputs `res2` to `res5`, at strides 4 to 32.

    Args:
        weights: "pretrained", a file, or "" for random weights.
        freeze_at: 1 freezes the stem, 2 also the first stage, and so on.
        blocks: how many of a MobileNet's blocks to keep, or 0 for all.
        stem_channels: how many channels of MobileNetV4's stem to keep, or 0 for all.
        fold_norms: compute a ResNet's or MobileNet's frozen norms inside its convolutions. The
            result and the state dict stay the same.
    """

    @configurable
    def __init__(
        self,
        *,
        name: str,
        weights: str = "",
        blocks: int = 0,
        stem_channels: int = 0,
        freeze_at: int = 0,
        freeze_norms: bool = False,
        fold_norms: bool = False,
        channels: int = 3,
    ) -> None:
        super().__init__()
        self.net: Any = _create(name, weights)
        info: Any = self.net.feature_info
        if info.reduction() != list(_STRIDES.values()):
            raise AerodetError(f"MODEL.TIMM.NAME: {name} has no stages at strides 4 to 32.")
        self._out_features = list(_STRIDES)
        self._out_feature_strides = _STRIDES
        self._out_feature_channels = dict(zip(_STRIDES, info.channels(), strict=True))
        if blocks:
            self._out_feature_channels["res5"] = keep_blocks(self.net, blocks)
        if stem_channels:
            prune_stem(self.net, stem_channels)
        self._channels_last = getattr(self.net, "output_fmt", None) == "NHWC"

        self._folded = freeze_norms and fold_norms
        self._folded &= timm.models.is_model_in_modules(name, ["resnet", "mobilenetv3"])
        if freeze_norms:
            # Unlike Detectron2's, timm's routine keeps the activation that some norms hold.
            timm.layers.freeze_batch_norm_2d(self.net)
        if self._folded:
            fold_frozen_norms(self.net)
        _freeze(self.net, freeze_at)
        if channels > 3:
            _add_channels(self.net, channels - 3)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        warn_if_set(cfg, {"MODEL.RESNETS.": "MODEL.TIMM.NAME"})
        return {
            "name": cfg.MODEL.TIMM.NAME,
            "weights": "" if cfg.MODEL.WEIGHTS else cfg.MODEL.TIMM.WEIGHTS,
            "blocks": cfg.MODEL.TIMM.NUM_BLOCKS,
            "stem_channels": cfg.MODEL.TIMM.STEM_CHANNELS,
            "freeze_at": cfg.MODEL.BACKBONE.FREEZE_AT,
            "freeze_norms": cfg.MODEL.TIMM.FREEZE_NORMS,
            "fold_norms": cfg.MODEL.FAST_PATH,
            "channels": len(cfg.MODEL.PIXEL_MEAN),
        }

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        # With fused convolutions, compiling would gain little.
        run = self.net if self._folded and fuses(images.device) else self._compiled
        return {
            name: stage.permute(0, 3, 1, 2) if self._channels_last else stage
            for name, stage in zip(_STRIDES, run(images), strict=True)
        }

    @region
    def _compiled(self, images: Tensor) -> list[Tensor]:
        return self.net(images)

    @property
    def size_divisibility(self) -> int:
        return 32


@BACKBONE_REGISTRY.register()
def build_timm_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    return TimmBackbone(cfg)


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """A timm network under Detectron2's FPN, which gives `p2` to `p5`, and `p6` to an RPN."""
    fpn = cfg.MODEL.FPN
    levels = fpn.IN_FEATURES or list(_STRIDES)
    top = LastLevelMaxPool() if "p6" in cfg.MODEL.RPN.IN_FEATURES else None
    kind = FusedFPN if cfg.MODEL.FAST_PATH and not fpn.NORM and fpn.FUSE_TYPE == "sum" else FPN
    return kind(TimmBackbone(cfg), levels, fpn.OUT_CHANNELS, fpn.NORM, top, fpn.FUSE_TYPE)


@BACKBONE_REGISTRY.register()
def build_timm_light_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """A timm network under `LightFPN`."""
    fpn = cfg.MODEL.FPN
    return LightFPN(TimmBackbone(cfg), fpn.IN_FEATURES or list(_STRIDES), fpn.OUT_CHANNELS)
