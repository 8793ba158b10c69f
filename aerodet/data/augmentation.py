"""Detectron2 augmentations for aerial tiles. Corners go through their `apply_coords`."""

from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.data import transforms as T

from aerodet.config import choice, fraction
from aerodet.errors import AerodetError
from aerodet.geometry.boxes import Floats, box_axes
from aerodet.scenes.bands import rgb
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


class Rotate(T.Augmentation):
    """A rotation about the centre: by a multiple of 90°, or by any angle at the same image size."""

    def __init__(self, any_angle: bool) -> None:
        self.any_angle = any_angle

    def get_transform(self, image: Pixels) -> T.Transform:
        degrees = _random_angle("any" if self.any_angle else "quarter")
        return T.RotationTransform(*image.shape[:2], degrees, expand=not self.any_angle)


class _Resize(T.ResizeTransform):
    """Detectron2's resize, to within one grey level, and four times as fast as its Pillow code."""

    def apply_image(self, img: Pixels, interp: int | None = None) -> Pixels:
        if interp is not None or img.ndim != 3:
            return super().apply_image(img, interp)
        planes = torch.from_numpy(np.require(img, requirements=["C", "W"]))[None].movedim(-1, 1)
        resized = F.interpolate(planes, (self.new_h, self.new_w), mode="bilinear", antialias=True)
        return resized[0].movedim(0, -1).numpy()


class Rescale(T.Augmentation):
    """Resizing by one factor for both axes, sampled uniformly on a log scale."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high

    def get_transform(self, image: Pixels) -> T.Transform:
        factor, size = _random_factor(self.low, self.high), image.shape[:2]
        return _Resize(*size, *(max(1, round(side * factor)) for side in size))


class _Affine(T.Transform):
    """Maps points by a 2 x 3 matrix, onto a square canvas that is black where it has no source."""

    def __init__(self, matrix: Floats, size: int) -> None:
        self.matrix, self.size = matrix, size

    def apply_image(self, img: Pixels) -> Pixels:
        matrix = self.matrix.copy()
        matrix[:, 2] += matrix[:, :2].sum(1) / 2 - 0.5  # OpenCV counts from the pixel's centre
        return np.asarray(cv2.warpAffine(img, matrix, (self.size, self.size)), np.uint8)

    def apply_coords(self, coords: Floats) -> Floats:
        return coords @ self.matrix[:, :2].T + self.matrix[:, 2]


class Warp(T.Augmentation):
    """A random scale, rotation and crop of `size` pixels. It shows one of `boxes`, if given any."""

    def __init__(self, size: int, scales: tuple[float, ...], turns: str) -> None:
        self.size, self.scales, self.turns = size, scales, turns

    def get_transform(self, image: Pixels, boxes: Floats | None) -> T.Transform:
        factor, extent = _random_factor(*self.scales), np.array(image.shape[1::-1])
        reach = self.size / factor / 2
        if boxes is not None and len(boxes):
            box = boxes[np.random.randint(len(boxes))]
            centre = (box[:2] + box[2:]) / 2 + np.random.uniform(-reach, reach, 2) / 2
        else:
            centre = np.random.uniform(0, extent)
        margin = np.minimum(reach, extent / 2)
        inside = centre.clip(margin, extent - margin)
        # Staying inside avoids black borders, but a rotated crop would then miss the corners.
        centre = (centre + inside) / 2 if self.turns == "any" else inside
        linear = factor * box_axes(np.array(_random_angle(self.turns), float))
        return _Affine(np.column_stack([linear, self.size / 2 - linear @ centre]), self.size)


class ColorJitter(T.Augmentation):
    """Random brightness, contrast and saturation. Extra channels and nodata stay as they are."""

    def __init__(self, strength: float) -> None:
        self.strength = strength

    def get_transform(self, image: Pixels) -> T.Transform:
        brightness, contrast, saturation = np.exp(np.random.uniform(-1, 1, 3) * self.strength)
        mixing = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) / 3)
        image = rgb(image)
        has_data = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        offset = brightness * (1 - contrast) * np.mean(cv2.mean(image, has_data)[:3])
        matrix = np.column_stack([mixing, np.full(3, offset)])

        def jitter(pixels: Pixels) -> Any:
            picture = cv2.copyTo(cv2.transform(rgb(pixels), matrix), has_data)
            return picture if pixels.shape[2] == 3 else np.dstack([picture, pixels[..., 3:]])

        return T.ColorTransform(jitter)


def _random_factor(low: float, high: float) -> float:
    return np.exp(np.random.uniform(np.log(low), np.log(high)))


def _random_angle(turns: str) -> float:
    if turns == "none":
        return 0
    return np.random.uniform(0, 360) if turns == "any" else 90 * np.random.randint(4)


def build_augmentations(cfg: CfgNode) -> list[T.Augmentation]:
    """Return, as far as the config asks for them: crop, resize, rotation, colour and flip."""
    steps, crop, scales = [], cfg.INPUT.CROP, tuple(cfg.INPUT.SCALE_RANGE)
    if crop.ENABLED:
        kinds = "relative_range", "relative", "absolute", "absolute_range"
        in_pixels = choice("INPUT.CROP.TYPE", crop.TYPE, kinds).startswith("absolute")
        steps.append(T.RandomCrop(crop.TYPE, [round(n) if in_pixels else n for n in crop.SIZE]))
    if len(scales) != 2 or not 0 < scales[0] <= scales[1]:
        raise AerodetError(f"INPUT.SCALE_RANGE must be two rising factors above 0, not {scales}.")
    turns = choice("INPUT.TURNS", cfg.INPUT.TURNS, ("none", "quarter", "any", "round"))
    turns = "any" if turns == "round" else turns  # the mapper refits the boxes
    if cfg.INPUT.WARP:
        steps.append(Warp(cfg.TILES.SIZE, scales, turns))
    else:
        steps += [Rescale(*scales)] if scales != (1, 1) else []
        steps += [Rotate(any_angle=turns == "any")] if turns != "none" else []
    if fraction("INPUT.COLOR_JITTER", cfg.INPUT.COLOR_JITTER):
        steps.append(ColorJitter(cfg.INPUT.COLOR_JITTER))
    flips = tuple(choice("Each of INPUT.FLIPS", flip, _FLIPS) for flip in cfg.INPUT.FLIPS)
    return [*steps, OneFlip(flips)]
