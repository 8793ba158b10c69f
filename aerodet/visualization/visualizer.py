"""Detectron2's `Visualizer`, with the drawing that `aerodet visualize` uses."""

from detectron2.structures import Instances
from detectron2.utils import visualizer

from aerodet.data.catalog import Record, predicted_objects, record_objects
from aerodet.geometry.objects import Objects
from aerodet.scenes.raster import Pixels
from aerodet.visualization.drawing import draw_objects, palette


class Visualizer(visualizer.Visualizer):
    """Draws exact quadrilaterals, thousands at a time, in one colour per class.

    The metadata must have `thing_classes`. Call these methods before the inherited ones, whose
    marks they would paint over.
    """

    img: Pixels

    def draw_instance_predictions(self, predictions: Instances) -> visualizer.VisImage:
        return self.draw_objects(predicted_objects(predictions, self.metadata.thing_classes))

    def draw_dataset_dict(self, dic: Record) -> visualizer.VisImage:
        return self.draw_objects(record_objects(dic, self.metadata.thing_classes))

    def draw_objects(self, objects: Objects) -> visualizer.VisImage:
        colours = palette(self.metadata.thing_classes)
        self.img = draw_objects(self.img, objects, colours, captions=True)
        self.output.reset_image(self.img)
        return self.output
