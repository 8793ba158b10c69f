"""A backbone of your own. Importing this file registers it."""

from itertools import pairwise

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from torch import Tensor, nn

_WIDTHS = 16, 32, 48, 64, 96


def _convolution(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class PlainNet(Backbone):
    """Gives `res2` to `res5` at strides 4 to 32, which is all that either model needs."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _convolution(3, _WIDTHS[0], 2)
        self.stages = nn.ModuleDict()
        for number, (inputs, outputs) in enumerate(pairwise(_WIDTHS), 2):
            layers = _convolution(inputs, outputs, 2), _convolution(outputs, outputs, 1)
            self.stages[f"res{number}"] = nn.Sequential(*layers)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        x, maps = self.stem(images), {}
        for name, stage in self.stages.items():
            maps[name] = x = stage(x)
        return maps

    def output_shape(self) -> dict[str, ShapeSpec]:
        levels = enumerate(zip(self.stages, _WIDTHS[1:], strict=True), 2)
        return {name: ShapeSpec(channels=width, stride=2**n) for n, (name, width) in levels}


@BACKBONE_REGISTRY.register()
def build_plain_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """IGOFormer takes a pyramid. QO-DETR would take the `PlainNet` itself."""
    net = PlainNet()
    return FPN(net, list(net.stages), cfg.MODEL.FPN.OUT_CHANNELS)
