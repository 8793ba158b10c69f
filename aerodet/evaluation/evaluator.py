"""The Detectron2 evaluator: it merges tiles into whole images and scores those."""

import logging
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from detectron2.data import Metadata, MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from aerodet.data.catalog import Record, load_dataset, predicted_objects, record_objects
from aerodet.data.layouts import read_labels
from aerodet.errors import AerodetError
from aerodet.evaluation.file_scoring import spelling_of
from aerodet.evaluation.merging import merge_scenes
from aerodet.evaluation.protocols import get_protocol
from aerodet.evaluation.report import Report
from aerodet.evaluation.scoring import score
from aerodet.formats.coco_results import CocoIds
from aerodet.formats.detections import check_destination, write_detections
from aerodet.formats.patches import Patch, PatchSet, find_manifest, patches_from_names
from aerodet.formats.records import renamed
from aerodet.geometry.objects import Objects
from aerodet.scenes.tiles import Window

logger = logging.getLogger(__name__)


class SceneEvaluator(DatasetEvaluator):
    """Scores by any of the protocols on whole images, for any Detectron2 detector.

    An input with a `window` is that part of the image `image_id`; one without is all of it.

    Patches are merged and scored as their uncut scenes. Those that `aerodet split` wrote are known
    by their manifest. Declare others in the data set's metadata, with `patch_names` (`devkit` or
    `mmrotate`) and, unless they have no labels, `scene_labels` (a path).

    Args:
        classes: the model's classes in its own order; by default the data set's.
        protocol: by default the one in the data set's metadata, or else `default`.
        iou, upright: as for `score`. Say `upright` for a detector that gives `Boxes`.
        merge, nms_iou: how to merge tiles, unless the protocol prescribes it.
        output_dir: gets the merged detections as DOTA's Task files and the score as `score.json`;
            under COCO's rules also `coco_results.json`; under DOTA's, for a split without labels,
            `submission.zip`.
    """

    def __init__(
        self,
        dataset_name: str,
        *,
        classes: Sequence[str] | None = None,
        protocol: str = "",
        iou: float | None = None,
        merge: str = "seams",
        nms_iou: float = 0.1,
        output_dir: Path | None = None,
        upright: bool = False,
    ) -> None:
        self.records, names = load_dataset(dataset_name)
        self.classes = list(names if classes is None else classes)
        spelled = list(map(spelling_of(names, self.classes).__getitem__, names))
        self.labels = {str(r["image_id"]): record_objects(r, spelled) for r in self.records}
        metadata = MetadataCatalog.get(dataset_name)
        self.patches = None
        if cut := self._find_patches(metadata):
            self.patches, self.labels = cut.patches, dict(cut.labels)
        self.ids = metadata.get("coco_ids") or self._detectron2_ids(metadata, names)
        self.labels = self.ids.in_order(self.labels)
        present = {name for labels in self.labels.values() for name in labels.classes.tolist()}
        if unknown := sorted(present - set(self.classes)):
            raise AerodetError(
                f"{dataset_name} has objects of {', '.join(unknown)}, but the model knows only "
                f"{', '.join(self.classes)}."
            )
        self.protocol = get_protocol(protocol or metadata.get("protocol", "default"))
        self.iou, self.output_dir, self.upright = iou, output_dir, upright
        self.merge, self.nms_iou = self.protocol.merge or merge, nms_iou
        for path in self._outputs()[1:]:
            check_destination(path, self.labels)
        self.reset()

    def reset(self) -> None:
        self._tiles: list[tuple[str, Window, Objects]] = []
        self.report: Report | None = None

    def process(self, inputs: list[Record], outputs: list[dict[str, Any]]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            height, width = output["instances"].image_size
            window = Window(*item.get("window", (0, 0, width, height)))
            self.add(item["image_id"], window, predicted_objects(output["instances"], self.classes))

    def add(self, image_id: Any, window: Window, found: Objects) -> None:
        """Take the detections in a window of an image, in the window's own pixels."""
        self._tiles.append((str(image_id), window, found))

    def evaluate(self) -> dict[str, dict[str, float]]:
        """Return the metrics and keep the whole `report`, on the main process.

        A split without any labels, such as a benchmark's test split, is written but not scored.
        """
        gathered = comm.gather(self._tiles)
        if not comm.is_main_process():
            return {}
        tiles = chain.from_iterable(gathered)
        detections = merge_scenes(tiles, self.patches, self.merge, self.nms_iou, self.upright)
        if self.output_dir:
            self.output_dir.mkdir(parents=True, exist_ok=True)  # so that a dot in it is no suffix
        for path in self._outputs():
            write_detections(
                path, detections.items(), self.classes, upright=self.upright, ids=self.ids
            )
        if not any(self.labels.values()):
            return {}
        self.report = score(
            self.labels, detections, self.classes, self.protocol, self.iou, upright=self.upright
        ).with_files(map(self._place, self.records))
        if self.output_dir:
            self.report.save(self.output_dir / "score.json")
        return {self.protocol.name: self.report.metrics()}

    def _place(self, record: Record) -> tuple[Path, Patch]:
        image = str(record["image_id"])
        patch = self.patches[image] if self.patches else Patch(image, 0, 0)
        return Path(record["file_name"]), patch

    def _detectron2_ids(self, metadata: Metadata, names: Sequence[str]) -> CocoIds:
        """Return the ids of a data set that Detectron2's own COCO reader registered."""
        classes = metadata.get("thing_dataset_id_to_contiguous_id", {})
        images = {str(r["image_id"]): r["image_id"] for r in self.records} if classes else {}
        return CocoIds(images, {names[index]: number for number, index in classes.items()})

    def _outputs(self) -> list[Path]:
        if not self.output_dir:
            return []
        if self.protocol.coco:
            return [self.output_dir, self.output_dir / "coco_results.json"]
        if self.protocol.dota_server and not any(self.labels.values()):
            return [self.output_dir, self.output_dir / "submission.zip"]
        return [self.output_dir]

    def _find_patches(self, metadata: Metadata) -> PatchSet | None:
        """If the images are patches, return them with the labels of the scenes that they show."""
        if naming := metadata.get("patch_names"):
            patches = patches_from_names(self.labels, naming)
            if source := metadata.get("scene_labels"):
                cut = PatchSet(patches, read_labels(Path(source)))
            elif any(self.labels.values()):
                raise AerodetError(f"{metadata.name}: to score patches, give their scene_labels.")
            else:
                cut = PatchSet(
                    patches, {patch.scene: Objects.empty() for patch in patches.values()}
                )
        elif self.records and (found := find_manifest(Path(self.records[0]["file_name"]))):
            cut = found
        else:
            return None
        for image in self.labels:
            if image not in cut.patches or cut.patches[image].scene not in cut.labels:
                raise AerodetError(f"{metadata.name}: no labelled scene is known for '{image}'.")
        scenes = {cut.patches[image].scene for image in self.labels}
        for image, patch in cut.patches.items():
            if patch.scene in scenes and image not in self.labels:
                logger.warning("Patches such as '%s' are missing, so their objects are too.", image)
                break
        logger.info("Merging %d patches into %d scenes.", len(self.labels), len(scenes))
        labels = {
            scene: renamed(part, [f"{metadata.name}, scene {scene}"] * len(part), self.classes)[0]
            for scene, part in cut.labels.items()
            if scene in scenes
        }
        return cut._replace(labels=labels)
