"""The commands as functions. PyTorch is imported only by what needs it, when it is first used."""

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aerodet.conversion.converting import convert as convert
from aerodet.conversion.label_output import LabelOutput
from aerodet.counting import count as count
from aerodet.errors import AerodetError, missing_extra
from aerodet.formats.choices import LabelOptions
from aerodet.formats.records import Split, collect_images
from aerodet.formats.sources import HORIZONTAL, ORIENTED
from aerodet.inference import hub
from aerodet.inference.group import current_group
from aerodet.inference.job import Outcome, predict_files
from aerodet.inference.predictor import Predictor
from aerodet.inference.views import AnyArea, outside_imagery, pixel_area
from aerodet.progress import Progress, quietly
from aerodet.scenes.raster import is_image
from aerodet.scenes.remote import is_url
from aerodet.visualization.model_view import ModelView

if TYPE_CHECKING:
    from aerodet.evaluation.report import Report


AnyPath = str | PathLike[str]
AnyModel = Predictor | AnyPath
"""A loaded model, or a path that `load` opens."""

_NEED_PYTORCH = {
    "aerodet.model_zoo": ("MODELS", "default_config", "get_config", "load_weights"),
    "aerodet.engine.datasets": ("label_kind", "use_folder"),
    "aerodet.training": ("train",),
}

if "detectron2.data" in sys.modules:
    import_module("aerodet.data.catalog")  # puts the benchmarks in Detectron2's catalog


def __getattr__(name: str) -> Any:
    for module, names in _NEED_PYTORCH.items():
        if name in names:
            return getattr(_with_pytorch(module), name)
    raise AttributeError(f"module 'aerodet.api' has no attribute {name!r}")


def _with_pytorch(module: str) -> Any:
    """Import a module that needs the training extra."""
    try:
        return import_module(module)
    except ImportError as error:
        if (advice := missing_extra(error)) is None:
            raise
        raise AerodetError(advice) from None


def load(path: AnyPath, device: str | None = None, overrides: Sequence[Any] = ()) -> Predictor:
    """Open a run folder, a `.safetensors`, `.pth` or `.onnx` file, or `hf://OWNER/NAME`.

    It runs on the best device present, unless one is given.
    """
    if not isinstance(path, str | PathLike):
        raise AerodetError(f"A model is given by its path, not as {type(path).__name__}.")
    if _is_imagery(Path(path)):
        raise AerodetError(
            f"{path}: is imagery, not a model. The model comes first, as in "
            "`aerodet predict runs/first scene.tif --out found.gpkg`."
        )
    path = hub.download_model(str(path)) if str(path).startswith(hub.PREFIX) else Path(path)
    if "TILES.SIZE" in overrides:  # a size that is asked for is never enlarged
        overrides = ["TEST.MAX_TILE", 0, *overrides]
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        from aerodet.inference.onnx_file import load_onnx

        return load_onnx(path, device and str(device), overrides)
    if not path.exists():
        raise AerodetError(f"{path}: no such model file.")
    return _with_pytorch("aerodet.model_zoo").load_model_file(path, device, overrides)


def _is_imagery(path: Path) -> bool:
    if not os.path.isdir(path):  # noqa: PTH112  (an address may be too long for a name)
        return is_image(path)
    is_run = any(path.glob("*.safetensors")) or (path / "config.yaml").exists()
    return not is_run and any(map(is_image, (*path.glob("*"), *path.glob("images/*"))))


def _loaded(model: AnyModel) -> Predictor:
    return model if isinstance(model, Predictor) else load(model)


def predict(
    predictor: AnyModel,
    inputs: AnyPath | Iterable[AnyPath],
    out: AnyPath,
    *,
    to: str | None = None,
    min_score: float | None = None,
    area: AnyArea | None = None,
    mosaic: str | None = None,
    overwrite: bool = False,
    progress: Progress = quietly,
) -> Outcome | None:
    """Write the detections in images, folders or URLs, in the format that `out` names.

    With `area`, a file of polygons, only that part of the imagery is read. `mosaic` says which
    rasters that touch are one scene: `auto` (the default for a map), `folder`, `all` or `none`.
    With `to`, a format of `convert`, the confident detections are written as pre-labels instead.
    """
    predictor = _loaded(predictor)
    paths, labels = [inputs] if isinstance(inputs, str | PathLike) else list(inputs), None
    if to is not None:
        labels = LabelOutput(Path(out), to, overwrite, True, predictor.settings.raster_options)
        labels.check_outside(Path(path) for path in paths if not is_url(path))
    images = collect_images([str(path) if is_url(path) else Path(path) for path in paths])
    return predict_files(
        predictor,
        images,
        Path(out),
        min_score,
        progress,
        labels=labels,
        area=area,
        mosaic=mosaic,
        overwrite=overwrite,
        group=current_group(),
    )


def evaluate(
    predictor: AnyModel,
    data: AnyPath,
    *,
    iou: float | None = None,
    format: str | None = None,
    point_size: float | None = None,
    layer: str | None = None,
    class_field: str | None = None,
    heading: bool = False,
    names: str | None = None,
    scene_labels: AnyPath | None = None,
    area: AnyArea | None = None,
    progress: Progress = quietly,
) -> "Report":
    """Score a model on a folder or a registered data set, under its TEST.PROTOCOL.

    `names` declares the images as patches cut by `devkit` or `mmrotate` from the scenes that
    `scene_labels` describes. With `area`, only that part of the imagery is read and scored. A
    model that has learnt headings is scored on them. With `heading`, any other model is an error.
    """
    from aerodet.data.layouts import scoring_split
    from aerodet.data.provenance import unseen_part
    from aerodet.evaluation.ground_truth import GroundTruth
    from aerodet.inference.validation import predict_split

    predictor = _loaded(predictor)
    settings, metadata = predictor.settings, dict[str, Any]()
    if heading and not settings.heading:
        raise AerodetError("This model has not learnt headings. Train it with --heading.")
    if registered := _registered_split(data):
        split, metadata = registered
    else:
        area_file = Path(area) if isinstance(area, str | PathLike) else None
        options = LabelOptions(format, point_size, layer, class_field, area_file, settings.heading)
        kind = HORIZONTAL if settings.upright else ORIENTED
        split = scoring_split(Path(data), predictor.classes, kind=kind, options=options)
    split = unseen_part(_within(split, area), settings.provenance, settings.held_out_from)
    split = _within(split, area)  # a held-out part may reach outside it
    if not names:
        names, scene_labels = metadata.get("patch_names"), metadata.get("scene_labels")
    scenes = Path(scene_labels) if scene_labels else None
    truth = GroundTruth(split, predictor.classes, str(data), names, scenes)
    if not truth.has_objects:
        where = "" if area is None else " in the area"
        raise AerodetError(f"{data} has no labelled objects{where} to score against.")
    protocol = settings.protocol or metadata.get("protocol", "")
    predictor = predictor.with_settings(protocol=protocol)
    return predict_split(predictor, truth, progress, current_group()).score(iou=iou)


def _registered_split(data: AnyPath) -> tuple[Split, dict[str, Any]] | None:
    """Return a benchmark or a data set of Detectron2's catalog, with its metadata."""
    from aerodet.data.benchmarks import get_benchmark

    if "detectron2.data" in sys.modules and not Path(data).exists():
        from aerodet.data import catalog

        if str(data) in catalog.DatasetCatalog:
            return catalog.load_split(str(data)), catalog.MetadataCatalog.get(str(data)).as_dict()
    benchmark = get_benchmark(data)
    return (benchmark.read(), {"protocol": benchmark.protocol}) if benchmark else None


def _within(split: Split, area: AnyArea | None) -> Split:
    """Limit each image's labelled area to `area`, and drop the images that it misses."""
    if area is None:
        return split
    area_on, images = pixel_area(area), []
    for image in split.images:
        part = (
            area_on(image.path)
            if image.area is None
            else area_on(image.path).intersection(image.area)
        )
        if part.area > 0:
            images.append(replace(image, area=part))
    if not images:
        raise outside_imagery(area)
    return replace(split, images=images)


def view(predictor: AnyModel, title: str = "model", figures: Sequence[str] = ()) -> ModelView:
    """Return what draws a model's detections and its named figures; by default all it has."""
    predictor = _loaded(predictor)
    if (model := getattr(predictor.backend, "model", None)) is None:
        return ModelView(predictor, title, figures)

    from aerodet.visualization.model_figures import FigureView
    from igoformer.figures import igoformer_figures
    from qodetr.figures import qodetr_figures

    return FigureView(predictor, title, igoformer_figures(model) | qodetr_figures(model), figures)
