"""From files of images, labels and detections to pictures."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from aerodet.data.layouts import read_labels
from aerodet.errors import AerodetError
from aerodet.formats.detections import read_detections
from aerodet.geometry.objects import Objects
from aerodet.scenes.raster import Raster
from aerodet.visualization.drawing import save_picture
from aerodet.visualization.scenes import draw_scene

logger = logging.getLogger(__name__)


def draw_files(
    images: Mapping[str, Path],
    labels: Path | None,
    detections: Path | None,
    out: Path,
    min_score: float,
    bands: Sequence[int],
    progress: Callable[[str, int, int], None],
    label_format: str | None = None,
) -> list[Path]:
    """Write `out/<id>.png` for each image, and return those paths."""
    for path in images.values():
        if out.resolve() == path.resolve().parent or (out / path.name).resolve() == path.resolve():
            raise AerodetError(f"{out} holds the images themselves. Choose another folder.")
    truth = None if labels is None else read_labels(labels, format=label_format)
    found = None if detections is None else read_detections(detections).images
    sources = [source for source in (found, truth) if source]
    classes = sorted({n for s in sources for part in s.values() for n in part.classes.tolist()})
    keys = {name: _possible_ids(name, path) for name, path in images.items()}
    for source, place in (truth, labels), (found, detections):
        if source and not any(key in source for ids in keys.values() for key in ids):
            logger.warning("%s names none of these images; it has '%s'.", place, next(iter(source)))

    def objects(source: dict[str, Objects] | None, name: str) -> Objects | None:
        if source is None:
            return None
        part = next((source[key] for key in keys[name] if key in source), Objects.empty())
        return part[part.scores >= min_score]

    written = []
    for name, path in images.items():
        with Raster(path, bands) as raster:
            picture = draw_scene(raster, objects(truth, name), objects(found, name), classes)
        written.append(out / f"{name}.png")
        save_picture(written[-1], picture)
        progress("Drawing", len(written), len(images))
    return written


def _possible_ids(name: str, path: Path) -> list[str]:
    """An image's id here, then its ids in runs that started from folders further up."""
    parts = path.resolve().with_suffix("").parts
    return [name, *("/".join(parts[-count:]) for count in range(1, len(parts)))]
