"""Train on a survey, then load the model: train.py SURVEY OUT [KEY VALUE ...]."""

import sys
from pathlib import Path

import kld  # noqa: F401
import plain_net  # noqa: F401
from detectron2.config import get_cfg
from survey import register_survey

from aerodet import api
from aerodet.config import CONFIGS
from aerodet.engine import Trainer
from igoformer import add_igoformer_config

if __name__ == "__main__":
    folder, out, *overrides = sys.argv[1:]
    for split in "train", "val":
        register_survey(f"survey_{split}", Path(folder, split))
    cfg = get_cfg()
    add_igoformer_config(cfg)
    cfg.merge_from_file(str(CONFIGS / "igoformer/tiny.yaml"))
    cfg.merge_from_file(str(CONFIGS / "demo.yaml"))
    cfg.merge_from_file(str(Path(__file__).with_name("config.yaml")))
    cfg.merge_from_list(overrides)
    cfg.OUTPUT_DIR = out
    print(Trainer(cfg).train()["survey_val"])

    image = min(Path(folder, "val").glob("*.png"))
    print(f"{image}: {len(api.load(out).predict(image))} objects")
