"""The Detectron2 evaluator: it merges tiles into whole images and scores those."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from detectron2.data import MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from aerodet.data.catalog import Record, load_dataset, predicted_objects, record_objects
from aerodet.errors import AerodetError
from aerodet.evaluation.protocols import get_protocol
from aerodet.evaluation.report import Report
from aerodet.evaluation.scoring import score
from aerodet.formats import task1
from aerodet.geometry.objects import Objects
from aerodet.scenes.merge import merge_tiles
from aerodet.scenes.tiles import Window


class SceneEvaluator(DatasetEvaluator):
    """Per-class AP50, AP75 and angle error on whole images, for any Detectron2 detector.

    An input with a `window` is that part of the image `image_id`; one without is all of it.

    Args:
        classes: the model's classes in its own order; by default the data set's.
        protocol: by default the one in the data set's metadata, or else `default`.
        merge, nms_iou: how to merge tiles, unless the protocol prescribes it.
        output_dir: gets the merged detections as Task 1 files and the score as `score.json`.
    """

    def __init__(
        self,
        dataset_name: str,
        *,
        classes: Sequence[str] | None = None,
        protocol: str = "",
        iou: float = 0.5,
        merge: str = "seams",
        nms_iou: float = 0.1,
        output_dir: Path | None = None,
    ) -> None:
        self.records, names = load_dataset(dataset_name)
        self.classes = list(names if classes is None else classes)
        self.labels = {str(r["image_id"]): record_objects(r, names) for r in self.records}
        present = {name for labels in self.labels.values() for name in labels.classes.tolist()}
        if unknown := sorted(present - set(self.classes)):
            raise AerodetError(
                f"{dataset_name} has objects of {', '.join(unknown)}, but the model knows only "
                f"{', '.join(self.classes)}."
            )
        metadata = MetadataCatalog.get(dataset_name)
        self.protocol = get_protocol(protocol or metadata.get("protocol", "default"))
        self.iou, self.output_dir = iou, output_dir
        self.merge, self.nms_iou = self.protocol.merge or merge, nms_iou
        self.reset()

    def reset(self) -> None:
        self._tiles: list[tuple[str, Window, Objects]] = []
        self.report: Report | None = None

    def process(self, inputs: list[Record], outputs: list[dict[str, Any]]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            height, width = output["instances"].image_size
            window = Window(*item.get("window", (0, 0, width, height)))
            found = predicted_objects(output["instances"], self.classes)
            self._tiles.append((str(item["image_id"]), window, found))

    def evaluate(self) -> dict[str, dict[str, float]]:
        """Return the metrics and keep the whole `report`, on the main process.

        A split without any labels, such as a benchmark's test split, is written but not scored.
        """
        gathered = comm.gather(self._tiles)
        if not comm.is_main_process():
            return {}
        tiles_of = defaultdict(list)
        for image, window, found in chain.from_iterable(gathered):
            tiles_of[image].append((window, found))
        detections = {
            image: merge_tiles(tiles, self.merge, self.nms_iou) for image, tiles in tiles_of.items()
        }
        if self.output_dir:
            task1.write_detections(self.output_dir, detections.items(), self.classes)
        if not any(self.labels.values()):
            return {}
        self.report = score(self.labels, detections, self.classes, self.protocol, self.iou)
        if self.output_dir:
            self.report.save(self.output_dir / "score.json")
        return {self.protocol.name: self.report.metrics()}
