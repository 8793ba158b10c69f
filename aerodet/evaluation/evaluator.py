"""The Detectron2 evaluator: it merges tiles into whole images and scores those."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from detectron2.data import MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from aerodet.data.catalog import Record, load_split, predicted_objects
from aerodet.evaluation.ground_truth import GroundTruth, TileDetections
from aerodet.evaluation.protocols import get_protocol
from aerodet.evaluation.report import Report
from aerodet.formats.detections import check_destination, write_detections
from aerodet.geometry.objects import Objects
from aerodet.scenes.tiles import Window


class SceneEvaluator(DatasetEvaluator):
    """Scores by any of the protocols on whole images, for any Detectron2 detector.

    An input with a `window` is that part of the image `image_id`; one without is all of it.

    Patches are merged and scored as their uncut scenes. Those that `aerodet split` wrote are known
    by their manifest. Declare others in the data set's metadata, with `patch_names` (`devkit` or
    `mmrotate`) and, unless they have no labels, `scene_labels` (a path).

    Args:
        classes: the model's classes in its order; by default the data set's.
        protocol: by default the one in the data set's metadata, or else `default`.
        iou, upright: as for `score`. Set `upright` for a detector that gives `Boxes`.
        heading: the top side of the boxes that `process` gets is their front.
        merge, nms_iou: how to merge tiles, unless the protocol prescribes it.
        thresholds: each class's minimum confidence, at which the report also gives a count.
        output_dir: gets the merged detections as DOTA's Task files and the score as `score.json`;
            under COCO's rules also `coco_results.json`; under DOTA's, for a split without labels,
            `submission.zip`. Earlier files of those names are replaced.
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
        heading: bool = False,
        thresholds: Mapping[str, float] | None = None,
    ) -> None:
        split, metadata = load_split(dataset_name), MetadataCatalog.get(dataset_name)
        self.classes = list(split.classes if classes is None else classes)
        patches = metadata.get("patch_names"), metadata.get("scene_labels")
        self.truth = GroundTruth(split, self.classes, dataset_name, *patches)
        self.thresholds, self.heading = thresholds, heading
        self.protocol = get_protocol(protocol or metadata.get("protocol", "default"))
        self.iou, self.output_dir, self.upright = iou, output_dir, upright
        self.merge, self.nms_iou = self.protocol.merge or merge, nms_iou
        for path in self._outputs()[1:]:
            check_destination(path, self.truth.labels, overwrite=True)
        self.reset()

    def reset(self) -> None:
        self._tiles: list[TileDetections] = []
        self.report: Report | None = None

    def process(self, inputs: list[Record], outputs: list[dict[str, Any]]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            height, width = output["instances"].image_size
            window = Window(*item.get("window", (0, 0, width, height)))
            detections = predicted_objects(output["instances"], self.classes, self.heading)
            self.add(item["image_id"], window, detections)

    def add(self, image_id: Any, window: Window, detections: Objects) -> None:
        """Take the detections in a window of an image, in the window's pixels."""
        self._tiles.append((str(image_id), window, detections))

    def evaluate(self) -> dict[str, dict[str, float]]:
        """Return the metrics and keep the whole `report`, on the main process.

        A split without any labels, such as a benchmark's test split, is written but not scored.
        """
        gathered = comm.gather(self._tiles)
        if not comm.is_main_process():
            return {}
        tiles = chain.from_iterable(gathered)
        detections = self.truth.merge(tiles, self.merge, self.nms_iou, self.upright)
        if self.output_dir:
            self.output_dir.mkdir(parents=True, exist_ok=True)  # so that a dot in it is no suffix
        for path in self._outputs():
            write_detections(
                path,
                detections.items(),
                self.classes,
                upright=self.upright,
                ids=self.truth.ids,
                overwrite=True,
            )
        if not self.truth.has_objects:
            return {}
        self.report = self.truth.score(
            detections, self.protocol, self.iou, upright=self.upright, thresholds=self.thresholds
        )
        if self.output_dir:
            self.report.save(self.output_dir / "score.json", overwrite=True)
        return {self.protocol.name: self.report.metrics()}

    def _outputs(self) -> list[Path]:
        if not self.output_dir:
            return []
        if self.protocol.coco:
            return [self.output_dir, self.output_dir / "coco_results.json"]
        if self.protocol.dota_server and not self.truth.has_objects:
            return [self.output_dir, self.output_dir / "submission.zip"]
        return [self.output_dir]
