"""Detectron2's rotated Faster R-CNN, as the baseline that our models are compared with.

The network, its losses and its sampling are Detectron2's. The fast path replaces three operators
that would make training on a CPU take days: the anchors' IoU, the proposals' NMS and the pooling.
"""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import batched_nms
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.modeling.proposal_generator.rrpn import RRPN
from detectron2.structures import Instances, RotatedBoxes
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from aerodet.geometry.box_iou import iou, normalise_angles
from aerodet.modeling.default_engine import check_default_engine
from aerodet.modeling.precision import autocast, read_precision
from aerodet.ops.pyramid import Pyramid
from aerodet.ops.roi_align import roi_align_gather


def _half_extents(boxes: Tensor) -> Tensor:
    """Return half the width and height of the envelopes of (N, 5) boxes."""
    angle, sides = torch.deg2rad(boxes[:, 4:]), boxes[:, 2:4]
    return (sides * angle.cos().abs() + sides.flip(1) * angle.sin().abs()) / 2


class NearbyRRPN(RRPN):
    """Computes the IoU only of boxes that can touch, and runs NMS on the proposals' envelopes."""

    @torch.no_grad()
    def label_and_sample_anchors(
        self, anchors: list[RotatedBoxes], gt_instances: list[Instances]
    ) -> tuple[list[Tensor], list[Tensor]]:
        boxes = RotatedBoxes.cat(anchors).tensor
        anchor_half, labels, targets = _half_extents(boxes), [], []
        for truth in (instances.gt_boxes.tensor for instances in gt_instances):
            half = _half_extents(truth)
            x, y = (
                (truth[:, [n]] - boxes[:, n]).abs() < half[:, [n]] + anchor_half[:, n]
                for n in (0, 1)
            )
            rows, columns = (x & y).nonzero(as_tuple=True)
            overlaps = boxes.new_zeros(len(truth), len(boxes))
            overlaps[rows, columns] = iou(truth[rows], boxes[columns])
            # An object that no anchor overlaps would make Detectron2's matcher accept them all.
            covered = overlaps.amax(1) > 0
            matched, label = self.anchor_matcher(overlaps[covered])
            labels.append(self._subsample_labels(label))
            targets.append(truth[covered][matched] if covered.any() else torch.zeros_like(boxes))
        return labels, targets

    @torch.no_grad()
    def predict_proposals(
        self,
        anchors: list[RotatedBoxes],
        logits: list[Tensor],
        deltas: list[Tensor],
        sizes: list[tuple[int, int]],
    ) -> list[Instances]:
        proposals = []
        for image, size in enumerate(sizes):
            parts = []
            for number, level in enumerate(anchors):
                best, rows = logits[number][image].topk(
                    min(self.pre_nms_topk[self.training], len(level))
                )
                moved = self.box2box_transform.apply_deltas(
                    deltas[number][image, rows], level.tensor[rows]
                )
                parts.append((moved, best, torch.full_like(rows, number)))
            boxes, scores, levels = map(torch.cat, zip(*parts, strict=True))
            half = _half_extents(boxes)
            envelopes = torch.cat([boxes[:, :2] - half, boxes[:, :2] + half], 1)
            kept = (envelopes.isfinite().all(1) & (boxes[:, 2:4] > 0).all(1)).nonzero()[:, 0]
            kept = kept[batched_nms(envelopes[kept], scores[kept], levels[kept], self.nms_thresh)]
            kept = kept[: self.post_nms_topk[self.training]]
            fields = {
                "proposal_boxes": RotatedBoxes(boxes[kept]),
                "objectness_logits": scores[kept],
            }
            proposals.append(Instances(size, **fields))
        return proposals


class GatherPooler(nn.Module):
    """Gives what Detectron2's `ROIPooler` does, through the gather."""

    def __init__(self, size: int, strides: list[int]) -> None:
        super().__init__()
        self.size, self.strides = size, strides

    def forward(self, maps: list[Tensor], boxes: list[RotatedBoxes]) -> Tensor:
        padded = pad_sequence([image_boxes.tensor for image_boxes in boxes], batch_first=True)
        pooled = roi_align_gather(Pyramid(maps, self.strides), padded, self.size)
        real = [
            rois[: len(image_boxes)]
            for rois, image_boxes in zip(pooled.transpose(2, 3), boxes, strict=True)
        ]
        return torch.cat(real).unflatten(2, (self.size, self.size))


@META_ARCH_REGISTRY.register()
class RotatedRCNN(GeneralizedRCNN):
    """`GeneralizedRCNN` under MODEL.PRECISION and MODEL.FAST_PATH, with normalised angles."""

    box_type = RotatedBoxes

    @configurable
    def __init__(self, *, precision: str = "fp32", **parts: Any) -> None:
        super().__init__(**parts)
        self.precision = precision
        # Detectron2 decodes boxes in the dtype of their deltas, and bf16 would be off by pixels.
        for head in self.proposal_generator.rpn_head, self.roi_heads.box_predictor:
            head.register_forward_hook(lambda _, __, outputs: _in_fp32(outputs))
        if not isinstance(pooler := self.roi_heads.box_pooler, GatherPooler):
            # Detectron2's pooling takes only fp32.
            pooler.register_forward_pre_hook(lambda _, x: ([m.float() for m in x[0]], x[1]))

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        check_default_engine(cfg)
        parts = super().from_config(cfg)
        if cfg.MODEL.FAST_PATH:
            shapes = parts["backbone"].to(memory_format=torch.channels_last).output_shape()
            strides = [shapes[name].stride for name in cfg.MODEL.ROI_HEADS.IN_FEATURES]
            size = cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION
            parts["proposal_generator"] = NearbyRRPN(cfg, shapes)
            parts["roi_heads"].box_pooler = GatherPooler(size, strides)
        return parts | {"precision": read_precision(cfg)}

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        if self.training:
            batched_inputs = [_with_normalised_angles(item) for item in batched_inputs]
        with autocast(self.device, self.precision):
            return super().forward(batched_inputs)


def _with_normalised_angles(item: dict[str, Any]) -> dict[str, Any]:
    """Detectron2 regresses angles as given, so normalise them to ±45°, near its anchors'."""
    labels = item["instances"]
    boxes = RotatedBoxes(normalise_angles(labels.gt_boxes.tensor))
    return item | {
        "instances": Instances(labels.image_size, gt_boxes=boxes, gt_classes=labels.gt_classes)
    }


def _in_fp32(outputs: Any) -> Any:
    """Cast a tensor, or nested lists and tuples of them."""
    return outputs.float() if isinstance(outputs, Tensor) else type(outputs)(map(_in_fp32, outputs))
