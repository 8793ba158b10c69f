"""Can a model tell two classes apart that differ only in a fourth band?

    python tools/bands_study.py --out runs/bands

Generated scenes get a temperature in kelvin as their fourth band. A random half of the objects are
warm, and the others are as cold as the ground. One model is trained with that band and one without,
and both are scored on scenes that have no other use.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import rasterio

from aerodet import allocator, api
from aerodet.data.generated import generate_scene
from aerodet.formats import dota

SIDE, OBJECTS, SCENES = 352, 24, {"train": 24, "val": 4, "test": 16}
GROUND_KELVIN, WARMER_BY = 288, 6


def write_scene(folder: Path, name: str, rng: np.random.Generator) -> None:
    picture, objects = generate_scene(rng, SIDE, SIDE, OBJECTS)
    warm = rng.random(len(objects)) < 0.5
    heat = np.zeros((SIDE, SIDE), np.float32)
    cv2.fillPoly(heat, list((objects.corners[warm] - 0.5).round().astype(np.int32)), [WARMER_BY])
    ground = cv2.resize(rng.normal(GROUND_KELVIN, 2, (6, 6)), (SIDE, SIDE))
    kelvin = ground + cv2.GaussianBlur(heat, (0, 0), 1) + rng.normal(0, 0.5, heat.shape)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    place = (
        "EPSG:32633",
        rasterio.Affine(0.5, 0, rng.uniform(3e5, 7e5), 0, -0.5, rng.uniform(1e6, 8e6)),
    )
    path = folder / "images" / f"{name}.tif"
    with rasterio.open(path, "w", "GTiff", SIDE, SIDE, 4, *place, "float32") as file:
        file.write(np.dstack([picture, kelvin]).transpose(2, 0, 1))
    labels = replace(objects, classes=np.where(warm, "warm", "cold"))
    dota.write_labels(folder / "labelTxt" / f"{name}.txt", labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="igoformer-small")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--bands", nargs="+", default=["1,2,3,4", "1,2,3"])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE")
    args = parser.parse_args()
    allocator.allow_tuning()
    data = args.out / "data"
    for seed, (split, count) in enumerate(SCENES.items()):
        for number in range(count):
            write_scene(data / split, f"{split}{number}", np.random.default_rng([seed, number]))
    for bands in args.bands:
        settings = ["INPUT.BANDS", bands, "SEED", 0, "SOLVER.MAX_ITER", args.steps, *args.set]
        api.train(data, args.out / bands, args.model, overrides=[*settings, "TEST.EVAL_PERIOD", 0])
        score = api.evaluate(api.load(args.out / bands), data / "test").mean("ap50") or 0
        print(json.dumps({"bands": bands, "AP50": round(100 * score, 1)}), flush=True)
