"""Train on a survey, then load the model: train.py SURVEY OUT [KEY VALUE ...]."""

import sys
from pathlib import Path

import plain_net  # noqa: F401
from survey import register_survey

from aerodet import api
from aerodet.engine.trainer import Trainer

if __name__ == "__main__":
    folder, out, *overrides = sys.argv[1:]
    for split in "train", "val":
        register_survey(f"survey_{split}", Path(folder, split))
    cfg = api.get_config(Path(__file__).with_name("config.yaml"), ["OUTPUT_DIR", out, *overrides])
    print(Trainer(cfg).train()["survey_val"])

    image = min(Path(folder, "val").glob("*.png"))
    print(f"{image}: {len(api.load(out).predict(image))} objects")
