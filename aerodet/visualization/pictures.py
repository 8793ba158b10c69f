"""From files of images, labels and detections to pictures."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from aerodet.errors import AerodetError
from aerodet.evaluation.file_scoring import LabelFiles, spelling_of, with_class_spelling
from aerodet.evaluation.protocols import get_protocol
from aerodet.formats.areas import Area, known_part
from aerodet.formats.detections import read_detections
from aerodet.geometry.objects import Objects
from aerodet.outputs import check_outputs
from aerodet.scenes.raster import Raster
from aerodet.visualization.drawing import save_picture
from aerodet.visualization.model_view import ModelView
from aerodet.visualization.scenes import Panel, draw_panels

logger = logging.getLogger(__name__)


def draw_files(
    images: Mapping[str, Path],
    out: Path,
    progress: Callable[[str, int, int], None],
    *,
    labels: LabelFiles | None = None,
    detections: Sequence[Path] = (),
    model: ModelView | None = None,
    min_score: float | None = None,
    area: Path | None = None,
    bands: Sequence[int] = (),
    protocol: str = "default",
    iou: float = 0.5,
    scores: bool = False,
    heading: bool = False,
    overwrite: bool = False,
) -> tuple[list[Path], list[str]]:
    """Write `out/<id>.png` and the model's `out/<id>.<figure>.png`.

    Return those paths, and the ids of any images among several that could not be drawn. With
    `heading`, the first sides of `detections` are marked as fronts. Only what is centred in `area`,
    and in a map's footprint, is scored.
    """
    _check_folder(images, out)
    inputs = [
        *images.values(),
        *detections,
        area,
        *(source.path for source in (labels, model) if source),
    ]
    endings = ["png", *(f"{figure}.png" for figure in (model.figures if model else ()))]
    pictures = [out / f"{name}.{ending}" for name in images for ending in endings]
    check_outputs(pictures, inputs, overwrite=overwrite)
    rules, marked = get_protocol(protocol), Area(area) if area else None
    ids = labels.ids if labels else None
    detection_sets = [read_detections(path, ids, images, heading=heading) for path in detections]
    kinds = [source.upright for source in detection_sets] + ([model.upright] if model else [])
    splits = {upright: labels.split(upright) for upright in set(kinds or [False]) if labels}
    truth = {upright: _by_image_id(split.labels, images) for upright, split in splits.items()}
    known = [name for split in splits.values() for name in split.classes]
    results = [_by_image_id(source.images, images) for source in detection_sets]
    for path, source, by_image in zip(detections, detection_sets, results, strict=True):
        if source.images and not by_image:
            example = next(iter(source.images))
            logger.warning("%s names none of these images; it has '%s'.", path, example)
    if unlabelled := [
        name for name in images if any(name not in by_image for by_image in truth.values())
    ]:
        logger.warning(
            "The labels do not name %d of these images, such as '%s'. Those are not scored.",
            *(len(unlabelled), unlabelled[0]),
        )
    names = [name for source in detection_sets for name in source.classes] + (
        model.classes if model else []
    )
    classes = sorted({*known, *spelling_of(names, known).values()})
    sources = list(zip(_titles(detections), detection_sets, results, strict=True))

    def panel(name: str, objects: Objects | None, title: str = "", upright: bool = False) -> Panel:
        if objects is not None:
            objects = with_class_spelling(objects, known)
        return Panel(truth.get(upright, {}).get(name), objects, title, upright)

    def draw(name: str, path: Path) -> None:
        panels, inside = [], known_part(path, marked)
        if inside is not None and inside.is_empty:
            return
        for title, source, by_image in sources:
            shown = by_image.get(name, Objects.empty()).confident(source.minimum_scores(min_score))
            part = known_part(path, marked, source.footprint)
            panels.append(panel(name, shown, title, source.upright)._replace(area=part))
        if model:
            predicted = model.predict(path, min_score, area=marked)
            live = panel(name, predicted, model.title, model.upright)._replace(area=inside)
            panels += [live] if model.draws_detections else []
            written.extend(
                model.write_figures(path, out / name, live.labels, predicted, overwrite=overwrite)
            )
        if panels or not model:
            with Raster(path, **(model.raster_options if model else {"bands": bands})) as raster:
                panels = panels or [panel(name, None)._replace(area=inside)]
                picture = draw_panels(raster, panels, classes, rules, iou, scores=scores)
            written.append(out / f"{name}.png")
            save_picture(written[-1], picture, overwrite=overwrite)

    written: list[Path] = []
    failed = []
    for done, (name, path) in enumerate(images.items(), 1):
        try:
            draw(name, path)
        except AerodetError as error:
            if len(images) == 1:
                raise
            logger.warning("%s", error)
            failed.append(name)
        progress("Drawing", done, len(images))
    if area and not (written or failed):
        raise AerodetError(f"{area}: the area lies outside the imagery.")
    return written, failed


def _check_folder(images: Mapping[str, Path], out: Path) -> None:
    for name, path in images.items():
        if path.resolve().parent in (out.resolve(), (out / name).parent.resolve()) or (
            (out / path.name).resolve() == path.resolve()
        ):
            raise AerodetError(f"{out} holds the images themselves. Choose another folder.")


def _by_image_id(source: Mapping[str, Objects], images: Mapping[str, Path]) -> dict[str, Objects]:
    """Return what `source` has on each of the images, by their ids here."""
    keys = {
        name: next((key for key in _possible_ids(name, path) if key in source), None)
        for name, path in images.items()
    }
    return {name: source[key] for name, key in keys.items() if key is not None}


def _possible_ids(name: str, path: Path) -> list[str]:
    """An image's id here, then its ids in runs that started from folders further up."""
    parts = path.resolve().with_suffix("").parts
    return [name, *("/".join(parts[-count:]) for count in range(1, len(parts)))]


def _titles(paths: Sequence[Path]) -> list[str]:
    """Name each path relative to their common folder."""
    whole = [path.absolute() for path in paths]
    return [str(path.relative_to(os.path.commonpath([p.parent for p in whole]))) for path in whole]
