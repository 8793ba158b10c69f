"""`check` with the plan that `train` would follow."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from aerodet.data import checking
from aerodet.data.check_report import Findings, Tiling
from aerodet.formats.choices import LabelOptions
from aerodet.formats.records import Split
from aerodet.formats.sources import HORIZONTAL, ORIENTED, without_unlabelled
from aerodet.planning.measurements import Measurements
from aerodet.planning.plan import Choice, Plan, default_model, make_plan
from aerodet.planning.training_data import prepare
from aerodet.progress import Progress, quietly
from aerodet.scenes.bands import listed
from aerodet.scenes.raster import Raster
from aerodet.scenes.training_range import learn_value_range


def check_and_plan(
    data: str | Path,
    model: str | None,
    device: str | None,
    options: LabelOptions,
    progress: Progress = quietly,
    bands: Sequence[int] = (),
) -> Findings:
    """Check data for one of the planned models, by default the one that `train` would choose."""
    # PyTorch may not be installed, so NVIDIA's driver tool is the sign of a GPU.
    device = device or ("cuda" if shutil.which("nvidia-smi") else "cpu")
    plans: list[Plan] = []

    def tiling(splits: dict[str, Split]) -> Tiling:
        source = next((splits[name] for name in splits if name not in ("val", "test")), None)
        if not (source and any(source.labels.values())):
            return Tiling()
        parts = prepare(without_unlabelled(source), splits.get("val"), options.area)
        train = Measurements.of(parts.train)
        val = Measurements.of(parts.val) if parts.val else None
        plans.append(make_plan(model or default_model(train, device), train, val, {}))
        plans[0].choices.extend(_band_choices(parts.train, bands))
        if obstacle := parts.obstacle():
            plans[0].choices.insert(0, Choice("labels", "not enough", obstacle))
        keys = plans[0].settings
        sides = (round(keys[key] / keys["INPUT.SCALE"]) for key in ("TILES.SIZE", "TILES.OVERLAP"))
        return Tiling(next(sides), next(sides), keys["MODEL.NUM_QUERIES"])

    kind = HORIZONTAL if model and model.startswith("qodetr") else ORIENTED
    findings = checking.check(
        data, tiling, kind=kind, options=options, bands=bands, progress=progress
    )
    return replace(findings, plan=next(iter(plans), None))


def _band_choices(train: Split, bands: Sequence[int]) -> list[Choice]:
    """Return the range of each band that was asked for, or else say which are left unused."""
    if not bands:
        with Raster(train.images[0].path) as raster:
            reason = f"--bands can add {listed(raster.unused_bands)}"
            return [Choice("bands", listed(raster.bands), reason)] if raster.unused_bands else []
    images = ((image.path, image.objects.corners, image.area) for image in train.images)
    ends = np.resize(learn_value_range(images, bands) or (0, 255), (len(bands), 2))
    return [
        Choice(f"band {band}", f"{low:.5g} to {high:.5g}", "the values that become 0 to 255")
        for band, (low, high) in zip(bands, ends, strict=True)
    ]
