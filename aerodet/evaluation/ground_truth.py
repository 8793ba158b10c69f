"""What a model is scored against: the labels of whole scenes, and the images that show them."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from aerodet.data.layouts import read_labels
from aerodet.errors import AerodetError
from aerodet.evaluation.file_scoring import with_class_spelling
from aerodet.evaluation.merging import merge_scenes
from aerodet.evaluation.protocols import Protocol
from aerodet.evaluation.report import Report
from aerodet.evaluation.scoring import score
from aerodet.formats.coco_results import CocoIds
from aerodet.formats.patches import Patch, PatchSet, find_manifest, patches_from_names
from aerodet.formats.records import Split, renamed
from aerodet.geometry.objects import Objects
from aerodet.geometry.regions import centred_in
from aerodet.scenes.tiles import Window

logger = logging.getLogger(__name__)

TileDetections = tuple[str, Window, Objects]
"""An image's id, a window of it, and the detections in the window's pixels."""


class GroundTruth:
    """A split as it is scored. Only what is centred in an image's `area` counts.

    Patches are merged and scored as their uncut scenes. Those that `aerodet split` wrote are known
    by their manifest.

    Args:
        classes: the model's classes, whose spelling the labels take.
        name: what messages call the split.
        patch_names: `devkit` or `mmrotate`, if the images are patches that this tool cut.
        scene_labels: the labels of the scenes that such patches were cut from.
    """

    def __init__(
        self,
        split: Split,
        classes: Sequence[str],
        name: str = "The data",
        patch_names: str | None = None,
        scene_labels: Path | str | None = None,
    ) -> None:
        self.images, self.classes, self.name = split.images, list(classes), name
        self.ids = CocoIds(split.image_ids, split.class_ids)
        self.labels = {
            image.id: with_class_spelling(
                image.objects[centred_in(image.objects.corners, image.area)], classes
            )
            for image in split.images
        }
        self._areas = {image.id: image.area for image in split.images if image.area is not None}
        self.patches: Mapping[str, Patch] | None = None
        if cut := self._find_patches(patch_names, scene_labels):
            if self._areas:
                raise AerodetError(f"{name}: patches are scored as whole scenes, not in an area.")
            self.patches, self.labels = cut.patches, self._scene_labels(cut)
        self.labels = self.ids.in_order(self.labels)
        present = {name for labels in self.labels.values() for name in labels.classes.tolist()}
        if unknown := sorted(present - set(self.classes)):
            raise AerodetError(
                f"{name} has objects of {', '.join(unknown)}, but the model knows only "
                f"{', '.join(self.classes)}."
            )

    @property
    def has_objects(self) -> bool:
        return any(self.labels.values())

    def merge(
        self, tiles: Iterable[TileDetections], strategy: str, nms_iou: float, upright: bool
    ) -> dict[str, Objects]:
        """Return the detections of each scene."""
        merged = merge_scenes(tiles, self.patches, strategy, nms_iou, upright)
        return {
            scene: detections[centred_in(detections.corners, self._areas.get(scene))]
            for scene, detections in merged.items()
        }

    def score(
        self,
        detections: Mapping[str, Objects],
        protocol: Protocol,
        iou: float | None = None,
        *,
        upright: bool = False,
        thresholds: Mapping[str, float] | None = None,
    ) -> Report:
        """Score merged detections. With each class's minimum confidence, count them too."""
        report = score(self.labels, detections, self.classes, protocol, iou, upright=upright)
        if thresholds:
            true = sum(map(len, self.labels.values()))
            detected = sum(len(part.confident(thresholds)) for part in detections.values())
            report = report.with_count(true, detected)
        patches = self.patches or {}
        return report.with_files(
            (image.path, patches.get(image.id, Patch(image.id, 0, 0))) for image in self.images
        )

    def _find_patches(self, naming: str | None, source: Path | str | None) -> PatchSet | None:
        """If the images are patches, return them with the labels of the scenes that they show."""
        if not naming:
            return find_manifest(self.images[0].path) if self.images else None
        patches = patches_from_names(self.labels, naming)
        if source:
            return PatchSet(patches, read_labels(Path(source)))
        if self.has_objects:
            raise AerodetError(f"{self.name}: to score patches, give their scene_labels.")
        return PatchSet(patches, {patch.scene: Objects.empty() for patch in patches.values()})

    def _scene_labels(self, cut: PatchSet) -> dict[str, Objects]:
        for image in self.labels:
            if image not in cut.patches or cut.patches[image].scene not in cut.labels:
                raise AerodetError(f"{self.name}: no labelled scene is known for '{image}'.")
        scenes = {cut.patches[image].scene for image in self.labels}
        for image, patch in cut.patches.items():
            if patch.scene in scenes and image not in self.labels:
                logger.warning("Patches such as '%s' are missing, so their objects are too.", image)
                break
        logger.info("Merging %d patches into %d scenes.", len(self.labels), len(scenes))
        return {
            scene: renamed(part, [f"{self.name}, scene {scene}"] * len(part), self.classes)[0]
            for scene, part in cut.labels.items()
            if scene in scenes
        }
