"""The base class of query-based detectors: Detectron2's inputs and outputs, and precision."""

import logging
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling import Backbone
from detectron2.structures import Boxes, Instances
from detectron2.utils import comm
from torch import Tensor, nn

from aerodet import compiling
from aerodet.config import choice, defaults, positive, warn_if_set
from aerodet.errors import AerodetError
from aerodet.modeling.default_engine import check_default_engine
from aerodet.modeling.folding import versions
from aerodet.modeling.layers import pick
from aerodet.modeling.precision import autocast, number_type, read_precision
from aerodet.modeling.replay import Function, Replay
from aerodet.modeling.structures import Predictions, Targets
from aerodet.modeling.training_replay import TrainingReplay
from aerodet.ops.accelerator import runs_triton

logger = logging.getLogger(__name__)

SIZE_DIVISIBILITY = 32

# Keys that users of Detectron2's own detectors are used to setting.
_UNUSED_KEYS = {
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": "a filter on the instances' scores, or --min-score",
    "MODEL.ROI_HEADS.NMS_THRESH_TEST": "TEST.DUPLICATE_IOU",
}


def padded(length: int) -> int:
    return (length + SIZE_DIVISIBILITY - 1) // SIZE_DIVISIBILITY * SIZE_DIVISIBILITY


class QueryDetector(nn.Module):
    """Runs a subclass's `all_stages` and `losses`, which see only tensors, as a Detectron2 model.

    Both get normalised `images` (B, C, H, W), padded at the right and bottom, and each image's
    unpadded `sizes` (B, 2) as width and height. Their boxes are in pixels and of the class's
    `box_type`.

    Args:
        scale: INPUT.SCALE. In inference it applies to an input whose `height` and `width` equal its
            image's, as from `DefaultPredictor`, unless that input is marked `scaled`.
        refuse_resized: raise for an input that Detectron2's default settings have resized.
    """

    backbone: Backbone
    box_type: type[Boxes]
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self,
        *,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        max_detections: int,
        best_class_only: bool = True,
        fast_path: bool = True,
        precision: str = "auto",
        graphs: bool = True,
        scale: float = 1.0,
        refuse_resized: bool = False,
    ) -> None:
        super().__init__()
        self.max_detections, self.best_class_only = max_detections, best_class_only
        self.fast_path, self.precision = fast_path, precision
        self.scale, self.refuse_resized = scale, refuse_resized
        self.replay = Replay() if fast_path and graphs else None
        self.training_replay = TrainingReplay() if self.replay else None
        self._weights: list[Tensor] = []  # listing them for every batch would take a millisecond
        self._overflowed = False
        for name, values in ("pixel_mean", pixel_mean), ("pixel_std", pixel_std):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        check_default_engine(cfg)
        choice("INPUT.FORMAT", cfg.INPUT.FORMAT, ("RGB",))
        unused = dict(_UNUSED_KEYS)
        if cfg.MODEL.ROI_HEADS.NUM_CLASSES != cfg.MODEL.NUM_CLASSES:
            unused["MODEL.ROI_HEADS.NUM_CLASSES"] = "MODEL.NUM_CLASSES"
        warn_if_set(cfg, unused)
        sizes, stock = ("MIN_SIZE_TEST", "MAX_SIZE_TEST"), defaults()[0]
        return {
            "scale": positive("INPUT.SCALE", cfg.INPUT.SCALE),
            "refuse_resized": all(cfg.INPUT[key] == stock[f"INPUT.{key}"] for key in sizes),
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "max_detections": positive("TEST.DETECTIONS_PER_IMAGE", cfg.TEST.DETECTIONS_PER_IMAGE),
            "best_class_only": cfg.TEST.BEST_CLASS_ONLY,
            "fast_path": cfg.MODEL.FAST_PATH,
            "precision": read_precision(cfg),
            "graphs": cfg.MODEL.COMPILE != "never",
        }

    def all_stages(self, images: Tensor, sizes: Tensor) -> Predictions:
        """Return what each stage of the decoder predicts, (S, B, N, ...)."""
        raise NotImplementedError

    def losses(self, images: Tensor, sizes: Tensor, targets: Targets) -> dict[str, Tensor]:
        raise NotImplementedError

    def train(self, mode: bool = True) -> Self:
        self._weights, self._overflowed = [], False
        for replay in filter(None, (self.replay, self.training_replay)):
            replay.reset()
        return super().train(mode)

    def replays(self, targets: Targets) -> bool:
        """Whether training may use CUDA graphs. A `Step` guarantees one backward pass per call.

        Without Triton, the gather's backward pass synchronises, which a graph cannot.
        """
        return bool(self.training_replay and targets.step) and runs_triton(self.device)

    def replayed(self, method: Function, targets: Targets, *inputs: Tensor) -> Sequence[Tensor]:
        """Run the part of `losses` whose shapes do not depend on the number of objects."""
        if not (self.training_replay and self.replays(targets)):
            return method(*inputs)
        self._weights = self._weights or [*self.parameters(), *self.buffers()]
        weights = [(weight.data_ptr(), weight.requires_grad) for weight in self._weights]
        return self.training_replay(method, inputs, (self.precision, compiling.backend(), *weights))

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.fast_path else torch.contiguous_format

    def autocast(self) -> torch.autocast:
        return autocast(self.device, "fp32" if self._overflowed else self.precision)

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        """Return named losses in training, and otherwise each image's `instances`."""
        if not self.training:
            batched_inputs = [self._apply_scale(item) for item in batched_inputs]
        images, sizes = self.preprocess([item["image"] for item in batched_inputs])
        if self.training:
            targets = self._targets(batched_inputs)
            return self.losses(images, sizes, targets)
        best = self.select(self._last_stage(images, sizes))
        return [self._output(*parts) for parts in zip(batched_inputs, *best, strict=True)]

    def preprocess(self, images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Normalise (C, H, W) images on the device and pad them with the mean colour."""
        sizes = torch.tensor([(image.shape[2], image.shape[1]) for image in images])
        width, height = map(padded, sizes.amax(0).tolist())
        shape = len(images), len(self.pixel_mean), height, width
        batch = torch.empty(shape, device=self.device, memory_format=self.memory_format)
        for target, image in zip(batch, images, strict=True):
            if image.shape != target.shape:
                target.copy_(self.pixel_mean)
            target[:, : image.shape[1], : image.shape[2]] = image.to(self.device, non_blocking=True)
        batch.sub_(self.pixel_mean).div_(self.pixel_std)
        return batch, sizes.float().to(self.device, non_blocking=True)

    def select(self, predictions: Predictions) -> tuple[Tensor, Tensor, Tensor]:
        """Return the boxes, scores and classes of the best pairs of a query and a class."""
        logits, boxes = predictions
        logits, classes = logits.topk(1 if self.best_class_only else logits.shape[2])
        pairs = logits.flatten(1)
        best, index = pairs.topk(min(self.max_detections, pairs.shape[1]))
        chosen = pick(boxes, index // logits.shape[2])
        return chosen, best.sigmoid(), classes.flatten(1).gather(1, index)

    def _apply_scale(self, item: dict[str, Any]) -> dict[str, Any]:
        image, size = item["image"], (item.get("height"), item.get("width"))
        if item.get("scaled") or None in size:
            return item
        if size != tuple(image.shape[1:]):
            if self.refuse_resized:
                raise AerodetError(
                    "INPUT.MIN_SIZE_TEST is Detectron2's default of 800, which resizes the image "
                    "and loses small objects. Set it to 0."
                )
            return item
        if self.scale == 1:
            return item
        shape = [max(1, round(side * self.scale)) for side in image.shape[1:]]
        # In 8 bits this is Pillow's filter, which training and `aerodet.load` use.
        pixels = image if image.dtype == torch.uint8 else image.round().clamp(0, 255).byte()
        resized = F.interpolate(pixels[None].cpu(), shape, mode="bilinear", antialias=True)
        return item | {"image": resized[0]}

    def _last_stage(self, images: Tensor, sizes: Tensor) -> Predictions:
        def run(*inputs: Tensor) -> Predictions:
            return self.all_stages(*inputs).stages(-1)

        if self.replay and images.is_cuda and not torch.is_grad_enabled():
            self._weights = self._weights or [*self.parameters(), *self.buffers()]
            weights = versions(self._weights)
            state = (
                self.precision,
                self._overflowed,
                compiling.backend(),
                torch.is_inference_mode_enabled(),
                weights,
            )
            predictions = Predictions(*self.replay(run, (images, sizes), state))
        else:
            predictions = run(images, sizes)
        in_fp16 = number_type(self.device, self.precision) == torch.float16
        if (
            in_fp16
            and not self._overflowed
            and not all(part.isfinite().all() for part in predictions)
        ):
            logger.warning("This model's activations overflow fp16, so it runs in fp32.")
            self._overflowed = True
            return run(images, sizes)
        return predictions

    def _targets(self, batch: list[dict[str, Any]]) -> Targets:
        """A batch that is one pass of a larger step carries that `Step` as `step`."""
        labels = [item["instances"] for item in batch]
        for item in labels:
            if type(item.gt_boxes) is not self.box_type:
                raise TypeError(
                    f"{type(self).__name__} trains on {self.box_type.__name__}, not on "
                    f"{type(item.gt_boxes).__name__}. Use aerodet's TileMapper, as "
                    "aerodet.engine.Trainer does."
                )
        counts = [len(item.gt_classes) for item in labels]
        columns = (
            torch.cat([item.gt_boxes.tensor for item in labels]),
            torch.cat([item.gt_classes for item in labels]),
            torch.arange(len(labels)).repeat_interleave(torch.tensor(counts)),
        )
        boxes, classes, images = (c.to(self.device, non_blocking=True) for c in columns)
        if step := batch[0].get("step"):
            normaliser = torch.full((), step.normaliser, device=self.device)
        else:
            total = torch.full((), float(sum(counts)), device=self.device)
            if (processes := comm.get_world_size()) > 1:
                dist.all_reduce(total)
            normaliser = total.clamp(min=1) / processes
        return Targets(boxes, classes, images, counts, normaliser, step)

    def _output(
        self, item: dict[str, Any], boxes: Tensor, scores: Tensor, classes: Tensor
    ) -> dict[str, Instances]:
        """By Detectron2's convention, boxes refer to the input's `height` and `width` if given."""
        seen_size = tuple(item["image"].shape[1:])
        size = item.get("height", seen_size[0]), item.get("width", seen_size[1])
        pred_boxes = self.box_type(boxes if size == seen_size else boxes.clone())
        if size != seen_size:
            pred_boxes.scale(size[1] / seen_size[1], size[0] / seen_size[0])
        return {
            "instances": Instances(size, pred_boxes=pred_boxes, scores=scores, pred_classes=classes)
        }
