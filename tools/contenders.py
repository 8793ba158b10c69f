"""What `benchmark.py` times: our two paths, and the competitors, which are never our dependencies.

Every network has random weights and sees the same generated scene with 30 objects.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from aerodet import api
from aerodet.compiling import compiled
from aerodet.data.catalog import to_instances
from aerodet.data.generated import generate_scene
from aerodet.data.mapper import to_tensor
from aerodet.engine.devices import build_model, compiler_for
from aerodet.engine.solver import build_optimizer
from aerodet.engine.stepping import Stepper
from aerodet.geometry.objects import Objects
from aerodet.modeling.precision import autocast, number_type
from aerodet.modeling.replay import Replay
from aerodet.scenes.raster import Pixels

_CLASSES = 15
PLAIN = "plain, fp32"


@dataclass(frozen=True)
class Job:
    model: str
    size: int
    batch: int
    train: bool
    device: torch.device

    def scene(self) -> tuple[Pixels, Objects]:
        return generate_scene(np.random.default_rng(0), self.size, self.size, 30)


class Entry(NamedTuple):
    """A network, and one step of inference or of training with it."""

    network: nn.Module
    step: Callable[[], Any]


def ours(job: Job, config: str | None = None, **keys: Any) -> Entry:
    """A step as the predictor or the trainer takes it, from uint8 images on the host."""
    settings: list[Any] = ["MODEL.TIMM.WEIGHTS", "", "MODEL.DEVICE", str(job.device)]
    settings += ["MODEL.NUM_CLASSES", _CLASSES, "SOLVER.IMS_PER_PASS", 0]
    settings += [part for key, value in keys.items() for part in (f"MODEL.{key}", value)]
    cfg = api.get_config(config or job.model, settings)
    model = build_model(cfg).train(job.train)
    pixels, objects = job.scene()
    image = to_tensor(pixels) if job.device.type == "cpu" else to_tensor(pixels).pin_memory()
    names, shape = sorted(set(objects.classes)), (job.size, job.size)
    labels = to_instances(objects, names, shape, cfg.MODEL.ORIENTED)
    run = Stepper(cfg, model, build_optimizer(cfg, model)).step if job.train else model

    def step() -> None:
        with compiled(compiler_for(cfg, tiles=0)):
            run([{"image": image, "instances": labels}] * job.batch)

    return Entry(model, step)


def _training(network: nn.Module, job: Job, loss: Callable[[], Tensor]) -> Entry:
    optimizer = torch.optim.AdamW(network.train().parameters(), 1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with autocast(job.device, "auto"):
            total = loss()
        total.backward()
        optimizer.step()

    return Entry(network, step)


def _on_device(job: Job) -> Tensor:
    """The competitors' networks get their images as floats that are already on the device."""
    batch = to_tensor(job.scene()[0]).to(job.device).expand(job.batch, -1, -1, -1) / 255
    return batch.contiguous(memory_format=torch.channels_last)


def _yolo() -> Any:
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
    from ultralytics import YOLO

    return YOLO("yolo26x-obb.yaml")


def yolo_network(job: Job, graph: bool = False) -> Entry:
    """The network alone, channels-last, in the fastest type. For inference its norms are folded."""
    network, images = _yolo().model.to(job.device), _on_device(job)
    if job.train:
        from ultralytics.cfg import get_cfg

        network.args = get_cfg()
        boxes = torch.tensor(job.scene()[1].boxes, dtype=torch.float32, device=job.device)
        boxes = torch.cat([boxes[:, :4] / job.size, -boxes[:, 4:].deg2rad()], 1)
        image_index = (
            torch.arange(job.batch, device=job.device).repeat_interleave(len(boxes)).float()
        )
        batch = {"img": images, "batch_idx": image_index, "cls": 0 * image_index[:, None]}
        batch["bboxes"] = boxes.repeat(job.batch, 1)
        network.to(memory_format=torch.channels_last)
        return _training(network, job, lambda: network.loss(batch)[0].sum())
    dtype = torch.float16 if job.device.type == "cuda" else number_type(job.device)
    network = network.fuse(verbose=False).eval().to(dtype, memory_format=torch.channels_last)

    def run(pixels: Tensor) -> list[Tensor]:
        return [network(pixels)[0]]

    inputs = [images.to(dtype)]
    return Entry(network, partial(Replay(), run, inputs, None) if graph else partial(run, *inputs))


def yolo_predict(job: Job) -> Entry:
    model, images = _yolo(), [job.scene()[0]] * job.batch
    options = {"imgsz": job.size, "device": str(job.device), "verbose": False}
    return Entry(model.model, partial(model.predict, images, **options))


def deformable_detr(job: Job) -> Entry:
    """Two stages with box refinement, and QO-DETR's queries and FFN."""
    from transformers import DeformableDetrConfig, DeformableDetrForObjectDetection

    sizes = dict.fromkeys(["num_queries", "two_stage_num_proposals"], 900)
    sizes |= dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 2048)
    switches = dict.fromkeys(["two_stage", "with_box_refine", "auxiliary_loss"], True)
    config = DeformableDetrConfig(num_labels=_CLASSES, **sizes, **switches)
    network, images = DeformableDetrForObjectDetection(config).to(job.device), _on_device(job)
    if job.train:
        boxes = torch.tensor(job.scene()[1].boxes[:, :4], device=job.device).float() / job.size
        labels = [{"boxes": boxes, "class_labels": (0 * boxes[:, 0]).long()}] * job.batch
        return _training(network, job, lambda: network(images, labels=labels).loss)
    return Entry(network, autocast(job.device, "auto")(partial(network.eval(), images)))


def precision_name(device: torch.device) -> str:
    return {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(number_type(device), "fp32")


def contenders(job: Job) -> dict[str, Callable[[Job], Entry]]:
    """Return the ways to do a job, by name: the plain path, ours by default, and competitors."""
    rows: dict[str, Callable[[Job], Entry]] = {PLAIN: partial(ours, FAST_PATH=False), "fast": ours}
    on_gpu = job.device.type == "cuda"
    if on_gpu:
        rows["fast, compiled"] = partial(ours, COMPILE="always")
    if on_gpu and not job.train:
        rows["fast, without CUDA graphs"] = partial(ours, COMPILE="never")
    if not api.get_config(job.model).MODEL.ORIENTED:
        return rows | ({"Deformable DETR": deformable_detr} if find_spec("transformers") else {})
    # On a CPU, Detectron2's own rotated operators take most of a minute for one image.
    # With random weights, every proposal would reach the last NMS in every class.
    baseline: dict[str, Any] = {
        "config": "baselines/rotated_faster_rcnn.yaml",
        "ROI_HEADS.SCORE_THRESH_TEST": 0.5,
    }
    rows["Rotated Faster R-CNN"] = partial(
        ours, FAST_PATH=not on_gpu, PRECISION=precision_name(job.device), **baseline
    )
    if find_spec("ultralytics"):
        rows["YOLO26x-obb, network only"] = yolo_network
        if not job.train:
            rows["YOLO26x-obb, predict()"] = yolo_predict
        if on_gpu and not job.train:
            rows["YOLO26x-obb, CUDA graph"] = partial(yolo_network, graph=True)
    return rows
