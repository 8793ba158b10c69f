"""Does `label_next.csv` name better images to label than chance does?

    python tools/labelling_study.py DATA --out runs/labelling --seeds 0 1 2

DATA has train/ and val/ in DOTA's layout. For each seed, a model learns from a few train images
and pre-labels some others. It is then fine-tuned twice: with the true labels of the images that the
list names, and with those of as many random ones. All three models are scored on val/, which has no
other use.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from aerodet import allocator, api
from aerodet.data.layouts import training_splits
from aerodet.formats.records import LabelledImage


def link(folder: Path, splits: Mapping[str, Sequence[LabelledImage]]) -> Path:
    for split, images in splits.items():
        for image in images:
            for kind, file in ("images", image.path), ("labelTxt", image.origin):
                (folder / split / kind).mkdir(parents=True, exist_ok=True)
                if file:
                    (folder / split / kind / file.name).symlink_to(file.resolve())
    return folder


def shuffled(images: Sequence[LabelledImage], seed: int) -> list[LabelledImage]:
    """Return the images in a random order that starts with one of each class."""
    order = [images[row] for row in np.random.default_rng(seed).permutation(len(images))]
    first = {name: image for image in order for name in image.objects.classes.tolist()}
    return list({image.id: image for image in [*first.values(), *order]}.values())


def trial(args: argparse.Namespace, images: Sequence[LabelledImage], seed: int) -> None:
    out, order = args.out / str(seed), iter(shuffled(images, seed))
    first, held_out, pool = (list(islice(order, count)) for count in args.images)

    def train(name: str, added: Sequence[LabelledImage], weights: Path | None) -> api.Predictor:
        data = link(out / f"{name}_data", {"train": [*first, *added], "val": held_out})
        settings = ["SEED", seed, "SOLVER.MAX_ITER", args.steps, "TEST.EVAL_PERIOD", 0]
        api.train(data, out / name, args.model, weights=weights, overrides=settings + args.set)
        return api.load(out / name, overrides=args.set)

    def score(name: str, model: api.Predictor, added: Sequence[LabelledImage]) -> None:
        ap50 = round(100 * (api.evaluate(model, args.data).mean("ap50") or 0), 1)
        size = {"images": len(added), "labels": sum(len(image.objects) for image in added)}
        print(json.dumps({"seed": seed, "model": name, "AP50": ap50} | size), flush=True)

    model = train("first", [], None)
    outcome = api.predict(model, [image.path for image in pool], out / "prelabels", to="dota")
    assert outcome is not None
    listed = [image for image in pool if image.id in outcome.label_next]
    print("Listed:", *(image.id for image in listed))
    for name, added in ("listed", listed), ("random", pool[: len(listed)]):
        score(name, train(name, added, out / "first"), added)
    score("first", model, first)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="igoformer-small")
    parser.add_argument("--steps", type=int, default=400, help="of each training")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    sizes = "how many to train on at first, to fit thresholds on, and to choose from"
    parser.add_argument("--images", type=int, nargs=3, default=[30, 10, 300], help=sizes)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE")
    arguments = parser.parse_args()
    allocator.allow_tuning()
    train_images = training_splits(arguments.data)[0].images
    for number in arguments.seeds:
        trial(arguments, train_images, number)
