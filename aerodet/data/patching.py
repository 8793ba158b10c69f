"""Cutting scenes into patch files, with the windows, names and object rule of MMRotate."""

import logging
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import rasterio
from rasterio.errors import NotGeoreferencedWarning

from aerodet.data.benchmarks import get_benchmark
from aerodet.data.cutting import Tile, cut_scene
from aerodet.data.layouts import NoLabelsError, find_splits
from aerodet.errors import AerodetError
from aerodet.formats import dota
from aerodet.formats.choices import LabelOptions
from aerodet.formats.folders import child
from aerodet.formats.patches import MANIFEST, Patch, PatchSet, patch_name, write_manifest
from aerodet.formats.records import LabelledImage, Split, collect_images
from aerodet.geometry.objects import Objects
from aerodet.scenes.raster import Raster
from aerodet.scenes.tiles import Window, check_tiling

logger = logging.getLogger(__name__)

_PADDING_BGR = (104, 116, 124)
# A window must have this fraction covered by the image, unless no window of the scene has that
# much.
_MIN_COVER, _NEARLY_BEST = 0.6, 0.01
# A scene is shared among workers only in runs this long, as each must decode a PNG from its top.
_SHORTEST_RUN = 32


class _Cut(NamedTuple):
    name: str
    size: int
    patch: Patch
    tile: Tile


def read_scenes(data: Path, options: LabelOptions) -> dict[str, Split]:
    """Return the splits at a path or of a benchmark's name. Images without labels are one split."""
    if benchmark := get_benchmark(data):
        return {"all": benchmark.read()}
    try:
        return {name: source.read() for name, source in find_splits(data, options=options).items()}
    except NoLabelsError:
        if options != LabelOptions():
            raise
    logger.warning("%s: no labels found, so only the images are cut.", data)
    images = collect_images([child(data, "images") or data] if data.is_dir() else [data])
    return {"all": Split([LabelledImage(n, path, Objects.empty()) for n, path in images.items()])}


def check_empty(folder: Path, staging: str = "") -> None:
    """Refuse a folder that holds anything but `staging`: old patches would mix with the new."""
    if folder.exists() and any(path.name != staging for path in folder.iterdir()):
        raise AerodetError(f"{folder} is not empty. Choose another folder, or empty it.")


def split_scenes(
    split: Split,
    out: Path,
    size: int = 1024,
    overlap: int = 200,
    scales: Sequence[float] = (1.0,),
    *,
    bands: Sequence[int] = (),
    workers: int | None = None,
    progress: Callable[[str, int, int], None] = lambda *_: None,
) -> PatchSet:
    """Write `images/`, `labelTxt/` and the manifest into a new or empty folder.

    Nothing is resampled: at scale r the window is `size / r`, and the overlap `overlap / r`. Scenes
    without any labels get no `labelTxt/`. A failed run leaves nothing in `out`.
    """
    check_tiling(size, overlap)
    if not scales or not all(0 < scale <= size - overlap for scale in scales):
        raise AerodetError(f"Scales must be above 0 and at most {size - overlap}, not {scales}.")
    check_empty(out)
    workers = workers or os.cpu_count() or 1
    grids = {int(size / scale): (int(overlap / scale), scale) for scale in scales}
    plans = [_plan(image, grids, bands) for image in split.images]
    runs = [run for plan in plans for run in _runs(plan, workers)]
    cut = PatchSet({cut.name: cut.patch for plan in plans for cut in plan}, split.labels)
    labelled = any(cut.labels.values())

    out.resolve().mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(".partial", ".", out))
    # Threads suffice, as decoding and encoding release the GIL.
    pool = ThreadPoolExecutor(workers)
    # Each `Raster` silences this warning while it opens, which holds only within one thread.
    with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        try:
            done = 0
            for count in pool.map(lambda run: _write(run, staging, bands, labelled), runs):
                done += count
                progress("Cutting", done, len(cut.patches))
            write_manifest(staging / MANIFEST, cut)
            check_empty(out, staging.name)
            for path in sorted(staging.iterdir()):
                path.rename(out / path.name)
        finally:
            pool.shutdown(cancel_futures=True)
            shutil.rmtree(staging)
    return cut


def _plan(
    image: LabelledImage, grids: Mapping[int, tuple[int, float]], bands: Sequence[int]
) -> list[_Cut]:
    """Return a scene's patches from top to bottom. `grids` has each size's overlap and scale."""
    with Raster(image.path, bands) as raster:
        extent = raster.width, raster.height
    cuts = []
    for size, (overlap, scale) in grids.items():
        for tile in cut_scene(str(image.path), extent, image.objects, size, overlap, "mmrotate"):
            x, y = tile.window[:2]
            patch = Patch(image.id, x, y, scale=scale)
            cuts.append(_Cut(patch_name(image.id, size, x, y), size, patch, tile))
    cover = np.array([cut.tile.window.width * cut.tile.window.height / cut.size**2 for cut in cuts])
    least = _MIN_COVER if cover.max() > _MIN_COVER else cover.max() - _NEARLY_BEST
    return sorted((cuts[n] for n in np.flatnonzero(cover > least)), key=lambda cut: cut.patch.y)


def _runs(cuts: list[_Cut], workers: int) -> list[list[_Cut]]:
    length = max(_SHORTEST_RUN, -(-len(cuts) // workers))
    return [cuts[start : start + length] for start in range(0, len(cuts), length)]


def _write(cuts: list[_Cut], folder: Path, bands: Sequence[int], labelled: bool) -> int:
    """Write patches of one scene and return their number."""
    with Raster(cuts[0].tile.file_name, bands) as raster:
        for name, size, _, tile in cuts:
            stem = folder / "images" / name
            stem.parent.mkdir(parents=True, exist_ok=True)
            (_write_tiff if raster.channels > 3 else _write_png)(stem, raster, tile.window, size)
            if labelled:
                dota.write_labels(folder / "labelTxt" / f"{name}.txt", tile.objects)
    return len(cuts)


def _write_png(stem: Path, raster: Raster, window: Window, size: int) -> None:
    pixels = cv2.cvtColor(raster.read(window), cv2.COLOR_RGB2BGR)
    margins = 0, size - window.height, 0, size - window.width
    pixels = cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_CONSTANT, value=_PADDING_BGR)
    Path(f"{stem}.png").write_bytes(cv2.imencode(".png", pixels)[1].data)


def _write_tiff(stem: Path, raster: Raster, window: Window, size: int) -> None:
    """Keep the values themselves, so that training can learn one range for all the scenes."""
    kind, blank = (np.float32, np.nan) if raster.deep else (np.uint8, 0)
    samples = [part.sample(size, window, whole=False) for part in raster.parts]
    planes = np.full((len(raster.bands), size, size), blank, kind)
    shown = np.dstack([np.where(valid[..., None], values, blank) for values, valid in samples])
    planes[:, : window.height, : window.width] = shown.transpose(2, 0, 1)
    options = {"photometric": "minisblack", "compress": "deflate", "dtype": kind}
    with rasterio.open(f"{stem}.tif", "w", "GTiff", size, size, len(planes), **options) as file:
        file.write(planes)
