"""Models and batches that are small enough to build in every test."""

import numpy as np
import torch

from aerodet import api
from aerodet.data.catalog import to_instances
from aerodet.data.mapper import to_tensor
from aerodet.engine.devices import build_model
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
MODELS = ["igoformer", "igoformer-small", "qodetr", "qodetr-small"]


def tiny_settings(**more):
    """Overrides that shrink any model. `A__B=1` stands for the key `A.B`."""
    settings = TINY | {key.replace("__", "."): value for key, value in more.items()}
    return [part for pair in settings.items() for part in pair]


def tiny_config(name, **more):
    return api.get_config(name, tiny_settings(**{"MODEL__NUM_CLASSES": 3} | more))


def tiny_model(name, shaken=False, **more):
    """With `shaken`, no layer is still at zero, so that every weight affects the result."""
    torch.manual_seed(0)
    model = build_model(tiny_config(name, **more))
    if shaken:
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.03 * torch.randn(parameter.shape)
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
