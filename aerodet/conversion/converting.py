"""Converting a labelled data set from one format to another."""

import logging
from pathlib import Path
from typing import NamedTuple

from aerodet.conversion.label_output import LabelOutput
from aerodet.data.benchmarks import get_benchmark
from aerodet.data.layouts import find_splits, share_classes, without_leak
from aerodet.errors import AerodetError
from aerodet.formats.choices import LabelOptions
from aerodet.formats.headings import check_fronts
from aerodet.formats.outlines import are_upright
from aerodet.formats.records import Split
from aerodet.formats.sources import ORIENTED, without_unlabelled
from aerodet.outputs import AnyPath
from aerodet.progress import Progress, quietly
from aerodet.scenes.scene import Header

logger = logging.getLogger(__name__)


class Converted(NamedTuple):
    """What was written: the number of images and of objects in each split, and the classes."""

    path: Path
    images: dict[str, int]
    objects: dict[str, int]
    classes: tuple[str, ...]


def convert(
    data: AnyPath,
    out: AnyPath,
    to: str,
    *,
    format: str | None = None,
    point_size: float | None = None,
    layer: str | None = None,
    class_field: str | None = None,
    heading: bool = False,
    overwrite: bool = False,
    progress: Progress = quietly,
) -> Converted:
    """Write the labels of a data set, one split or a benchmark in the format `to`.

    `out` becomes a folder that `train` reads, with links to the images. For `gpkg` it can also be
    a `.gpkg` file. The other options say how to read the labels, as for `train`.
    """
    output, data = LabelOutput(Path(out), to, overwrite), Path(data)
    output.check([data])
    options = LabelOptions(format, point_size, layer, class_field, heading=heading)
    splits, oriented = _read(data, options)
    classes = (first := next(iter(splits.values()))).classes
    if heading:
        check_fronts(first, data)
    images = [image for split in splits.values() for image in split.images]
    output.check({file for i in images for file in (i.path, i.origin)}, classes=classes)
    # If only a file was given, the output may lie in its folder.
    output.check_outside({i.path.parent for i in images} if data.is_dir() else ())
    headers: dict[Path, Header] = {}
    for done, image in enumerate(images, 1):
        headers[image.path] = Header.read(image.path)
        output.check_image(headers[image.path])
        progress("Reading", done, len(images))
    if partly := sum(image.area is not None for image in images):
        logger.warning("%d images have regions to ignore, which %s cannot mark.", partly, to)
    parts = {
        name: {image.id: (headers[image.path], image.objects) for image in split.images}
        for name, split in splits.items()
    }
    output.write(parts, classes, oriented, progress)
    objects = {name: sum(map(len, split.labels.values())) for name, split in splits.items()}
    return Converted(output.path, {name: len(p) for name, p in parts.items()}, objects, classes)


def _read(data: Path, options: LabelOptions) -> tuple[dict[str, Split], bool]:
    """Return the splits as `train` would use them, and whether their boxes are oriented."""
    if benchmark := get_benchmark(data):
        splits, oriented = {"all": benchmark.read()}, False
    else:
        sources = find_splits(data, options=options)
        splits = share_classes({name: source.read() for name, source in sources.items()})
        oriented = any(source.kind == ORIENTED for source in sources.values())
    first = next(iter(splits))
    if not (splits := {name: split for name, split in splits.items() if split.images}):
        raise AerodetError(f"{data}: has no labelled images.")
    if first in splits and first not in ("val", "test"):
        # Written out, an image that nobody has labelled would look like background.
        splits[first] = without_unlabelled(splits[first])
        if "val" in splits:
            splits[first], val = without_leak(splits[first], splits["val"])
            if val is None:
                del splits["val"]
    labels = (image.objects for split in splits.values() for image in split.images)
    return splits, oriented or not all(are_upright(part.corners).all() for part in labels)
