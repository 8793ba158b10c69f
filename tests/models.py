"""Models and batches that are small enough to build in every test."""

import cv2
import numpy as np
import torch
from detectron2.structures import Instances, RotatedBoxes

from aerodet import api
from aerodet.data.catalog import to_instances
from aerodet.data.mapper import to_tensor
from aerodet.engine.devices import build_model
from aerodet.engine.torch_backend import build_predictor
from aerodet.geometry import Objects

TINY = {
    "MODEL.DEVICE": "cpu",
    "MODEL.PRECISION": "fp32",
    "MODEL.NUM_QUERIES": 20,
    "MODEL.TIMM.NAME": "test_resnet",
    "MODEL.TIMM.WEIGHTS": "",
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.IGOFORMER.NUM_STAGES": 2,
    "MODEL.IGOFORMER.NUM_GROUPS": 4,
    "MODEL.IGOFORMER.FFN_DIM": 32,
    "MODEL.QODETR.CHANNELS": 64,
    "MODEL.QODETR.ENCODER_LAYERS": 1,
    "MODEL.QODETR.DECODER_LAYERS": 2,
    "MODEL.QODETR.FFN_DIM": 32,
    "MODEL.QODETR.CANVAS": 128,
    "DATALOADER.NUM_WORKERS": 0,
}
NANO = {"MODEL__TIMM__NAME": "mobilenetv4_conv_small"}  # no toy network can be pruned as it is
MODELS = ["igoformer", "igoformer-small", "qodetr", "qodetr-small"]


def tiny_settings(**more):
    """Overrides that shrink any model. `A__B=1` stands for the key `A.B`."""
    settings = TINY | {key.replace("__", "."): value for key, value in more.items()}
    return [part for pair in settings.items() for part in pair]


def tiny_config(name, **more):
    more = NANO | more if name == "igoformer-nano" else more
    return api.get_config(name, tiny_settings(**{"MODEL__NUM_CLASSES": 3} | more))


def tiny_model(name, shaken=False, **more):
    """With `shaken`, no layer is still at zero, so that every weight affects the result."""
    torch.manual_seed(0)
    model = build_model(tiny_config(name, **more))
    if shaken:
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.03 * torch.randn(parameter.shape).to(parameter.device)
    return model


def sample(model, count, size=(64, 96), seed=0, classes=3):
    """One random image of (height, width) with `count` random objects."""
    rng = np.random.default_rng(seed)
    boxes = rng.uniform([0, 0, 4, 3, -90], [size[1], size[0], 30, 12, 90], (count, 5))
    names = [str(number) for number in range(classes)]
    objects = Objects.from_boxes(boxes, rng.choice(names, count))
    oriented = model.box_type.__name__ == "RotatedBoxes"
    return {
        "image": to_tensor(rng.integers(256, size=(*size, 3), dtype=np.uint8)),
        "instances": to_instances(objects, names, size, oriented),
    }


class Blobs(torch.nn.Module):
    """A stand-in detector: a box around each of the first `limit` regions that are bright red."""

    def __init__(self, limit=20, extra=()):
        super().__init__()
        self.limit, self.extra, self.seen = limit, list(extra), []

    def forward(self, batch):
        return [{"instances": self.detect(item)} for item in batch]

    def detect(self, item):
        bright = (item["image"][0].numpy() > 127).astype(np.uint8)
        self.seen.append(bright.shape)
        outlines, _ = cv2.findContours(bright, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        bounds = [cv2.boundingRect(outline) for outline in outlines[: self.limit]]
        boxes = [(x + w / 2, y + h / 2, w, h, 0) for x, y, w, h in bounds] + self.extra
        scores, classes = torch.full((len(boxes),), 0.9), torch.zeros(len(boxes), dtype=torch.long)
        found = RotatedBoxes(torch.tensor(boxes).view(-1, 5))
        found.scale(item["width"] / bright.shape[1], item["height"] / bright.shape[0])
        size = item["height"], item["width"]
        return Instances(size, pred_boxes=found, scores=scores, pred_classes=classes)


def stand_in(model, classes=("a",), **more):
    """A predictor with tiles of 256 px around a stand-in detector."""
    usual = {"TILES__SIZE": 256, "TILES__OVERLAP": 32, "MODEL__WEIGHTS": __file__}
    return build_predictor(tiny_config("igoformer", **usual | more), model, classes)
