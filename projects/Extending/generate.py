"""Write a survey of generated scenes to try the example on: generate.py SURVEY."""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from survey import BOX

from aerodet.data.generated import generate_scene

if __name__ == "__main__":
    for seed, (split, count) in enumerate([("train", 120), ("val", 12)]):
        folder = Path(sys.argv[1], split)
        folder.mkdir(parents=True)
        with (folder / "objects.csv").open("w", newline="", encoding="utf-8") as file:
            table = csv.writer(file)
            table.writerow(["image", "class", *BOX])
            for number in range(count):
                pixels, objects = generate_scene(
                    np.random.default_rng([seed, number]), 352, 352, 24
                )
                Image.fromarray(pixels).save(folder / f"{number}.png", compress_level=0)
                for name, box in zip(objects.classes, objects.boxes.round(2), strict=True):
                    table.writerow([f"{number}.png", name, *box])
