from functools import cache

import pytest

from aerodet import api
from aerodet.data.generated import write_scenes
from aerodet.engine import Trainer
from tests.models import tiny_config


@pytest.fixture(scope="session")
def few_tiles(tmp_path_factory):
    """Two tiles of three objects each, as both train and val."""
    folder = tmp_path_factory.mktemp("few_tiles")
    for split in "train", "val":
        write_scenes(folder / split, 2, seed=5, size=96, count=3)
    return folder


@pytest.fixture(scope="session")
def overfitted(few_tiles, tmp_path_factory):
    """Return the run folder of a model that was trained on those, from random weights."""

    @cache
    def train(name):
        out = tmp_path_factory.mktemp("overfitted")
        schedule = {"SOLVER__MAX_ITER": 150, "SOLVER__IMS_PER_BATCH": 2, "SOLVER__BASE_LR": 3e-3}
        plain = {"INPUT__FLIPS": [], "INPUT__MOSAIC": 0, "MODEL__IGOFORMER__NOISY_QUERIES": 12}
        plain |= {"MODEL__BACKBONE__FREEZE_AT": 0, "MODEL__TIMM__FREEZE_NORMS": False}
        cfg = tiny_config(name, OUTPUT_DIR=str(out), **schedule | plain)
        api.use_folder(cfg, few_tiles)
        Trainer(cfg).train()
        return out

    return train
