"""Augmentations for aerial tiles, as Detectron2's. Corners go through their `apply_coords`."""

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.data import transforms as T

from aerodet.config import choice
from aerodet.errors import AerodetError
from aerodet.scenes.raster import Pixels

_FLIPS = ("horizontal", "vertical", "diagonal")


class OneFlip(T.Augmentation):
    """One of the given flips or none, with equal chances. `diagonal` is both of the others."""

    def __init__(self, flips: tuple[str, ...] = _FLIPS) -> None:
        self.flips = flips

    def get_transform(self, image: Pixels) -> T.Transform:
        flip = np.random.choice(["none", *self.flips])
        across, down = T.HFlipTransform(image.shape[1]), T.VFlipTransform(image.shape[0])
        steps = {"horizontal": [across], "vertical": [down], "diagonal": [across, down]}
        return T.TransformList(steps.get(flip, []))


class Turn(T.Augmentation):
    """A turn about the centre, by a multiple of 90° with the canvas or by any angle without."""

    def __init__(self, any_angle: bool) -> None:
        self.any_angle = any_angle

    def get_transform(self, image: Pixels) -> T.Transform:
        degrees = np.random.uniform(0, 360) if self.any_angle else 90 * np.random.randint(4)
        return T.RotationTransform(*image.shape[:2], degrees, expand=not self.any_angle)


class _Resize(T.ResizeTransform):
    """Detectron2's, to within one grey level, at four times the speed of its Pillow."""

    def apply_image(self, img: Pixels, interp: int | None = None) -> Pixels:
        if interp is not None or img.ndim != 3:
            return super().apply_image(img, interp)
        planes = torch.from_numpy(np.require(img, requirements=["C", "W"]))[None].movedim(-1, 1)
        resized = F.interpolate(planes, (self.new_h, self.new_w), mode="bilinear", antialias=True)
        return resized[0].movedim(0, -1).numpy()


class Rescale(T.Augmentation):
    """Resizing by one factor for both axes, drawn evenly on a log scale."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high

    def get_transform(self, image: Pixels) -> T.Transform:
        factor = np.exp(np.random.uniform(np.log(self.low), np.log(self.high)))
        size = image.shape[:2]
        return _Resize(*size, *(max(1, round(side * factor)) for side in size))


def build_augmentations(cfg: CfgNode) -> list[T.Augmentation]:
    """Return, as far as the config asks for them: crop, resize, turn and flip."""
    steps, crop, scales = [], cfg.INPUT.CROP, tuple(cfg.INPUT.SCALE_RANGE)
    if crop.ENABLED:
        kinds = "relative_range", "relative", "absolute", "absolute_range"
        in_pixels = choice("INPUT.CROP.TYPE", crop.TYPE, kinds).startswith("absolute")
        steps.append(T.RandomCrop(crop.TYPE, [round(n) if in_pixels else n for n in crop.SIZE]))
    if len(scales) != 2 or not 0 < scales[0] <= scales[1]:
        raise AerodetError(f"INPUT.SCALE_RANGE must be two rising factors above 0, not {scales}.")
    if scales != (1, 1):
        steps.append(Rescale(*scales))
    if choice("INPUT.TURNS", cfg.INPUT.TURNS, ("none", "quarter", "any")) != "none":
        steps.append(Turn(any_angle=cfg.INPUT.TURNS == "any"))
    flips = tuple(choice("Each of INPUT.FLIPS", flip, _FLIPS) for flip in cfg.INPUT.FLIPS)
    return [*steps, OneFlip(flips)]
