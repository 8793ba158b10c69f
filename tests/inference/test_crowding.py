import numpy as np
import pytest

from aerodet.formats import dota
from aerodet.geometry import Objects, boxes_to_corners, clip, overlapping_pairs
from aerodet.inference.backend import Backend, RawDetections
from aerodet.inference.predictor import Predictor
from aerodet.inference.settings import Settings


class Oracle(Backend):
    """Returns up to `queries` of the labels that show in a tile of `position_image`, as pieces."""

    def __init__(self, labels, queries, noise=0.0, query_tile=0):
        self.labels, self.queries, self.noise, self.query_tile = labels, queries, noise, query_tile
        self.classes, self.numbers = np.unique(labels.classes, return_inverse=True)
        self.rng, self.tiles = np.random.default_rng(0), 0

    def start(self, tiles):
        self.tiles += len(tiles)
        return lambda: [self.detect(tile) for tile in tiles]

    def detect(self, pixels):
        red, green, blue = pixels[0, 0].tolist()
        x, y = red + 256 * (blue // 16 - 1), green + 256 * (blue % 16)
        pieces, shown = clip(self.labels.corners, (x, y, x + pixels.shape[1], y + pixels.shape[0]))
        tiles = max(1, pixels[..., 0].size / self.query_tile**2) if self.query_tile else 1
        rows = self.rng.permutation(np.flatnonzero(shown >= 0.2))[: int(tiles * self.queries)]
        boxes = self.labels.with_corners(pieces - (x, y))[rows].boxes
        boxes[:, :4] += self.rng.normal(0, self.noise, (len(rows), 4))
        return RawDetections(boxes, self.rng.uniform(0.6, 0.95, len(rows)), self.numbers[rows])


def position_image(width, height):
    y, x = np.mgrid[:height, :width]
    return np.dstack([x % 256, y % 256, 16 * (x // 256 + 1) + y // 256]).astype(np.uint8)


def errors(labels, size, queries, tile, overlap, max_tile=0):
    """Return how many objects are missed, and how many boxes are repeated or wrong."""
    oracle = Oracle(labels, queries, query_tile=max_tile and tile)
    larger = {"max_tile": max_tile, "query_tile": oracle.query_tile}
    settings = Settings(tile=tile, overlap=overlap, queries=queries, **larger)
    found = Predictor(oracle, settings, oracle.classes.tolist()).predict(position_image(*size))
    truth, shown = clip(labels.corners, (0, 0, *size))
    i, _, iou = overlapping_pairs(truth, found.corners, (labels.classes, found.classes))
    hits = len(np.unique(i[iou > 0.5]))
    return int((shown >= 0.2).sum()) - hits, len(found) - hits


@pytest.mark.parametrize("angle", [0, 20])
def test_a_car_park_of_objects_longer_than_a_quarters_overlap(angle):
    boxes = [(x, y, 44, 10, angle) for x in range(25, 350, 50) for y in range(14, 340, 16)]
    assert errors(Objects.from_boxes(boxes, "truck"), (352, 352), 24, 160, 64) == (0, 0)


def test_a_crowded_large_tile_is_cut_into_parts_that_have_more_queries_for_their_ground():
    boxes = [(x, y, 8, 6, 0) for x in range(10, 630, 20) for y in range(10, 150, 12)]
    assert errors(Objects.from_boxes(boxes, "car"), (640, 160), 24, 160, 32, 640) == (0, 0)


@pytest.mark.parametrize(("max_tile", "tiles"), [(0, 49), (512, 4), (4096, 1), (100, 49)])
def test_larger_tiles_find_the_same_objects_in_fewer_passes(max_tile, tiles):
    boxes = [(x, y, 20, 8, 30) for x in range(30, 880, 70) for y in range(30, 880, 70)]
    model = Oracle(Objects.from_boxes(boxes, "car"), 24, query_tile=160)
    settings = Settings(tile=160, overlap=32, queries=24, max_tile=max_tile, query_tile=160)
    found = Predictor(model, settings, ["car"]).predict(position_image(900, 900))
    assert (len(found), model.tiles) == (len(boxes), tiles)


def test_a_rail_yard_of_objects_too_long_for_any_part():
    boxes = [(x, y, 90, 4, 0) for x in range(50, 300, 100) for y in range(6, 156, 7)]
    assert errors(Objects.from_boxes(boxes, "train"), (300, 160), 24, 160, 64) == (0, 0)


@pytest.mark.parametrize(("tile", "overlap"), [(1024, 200), (640, 128), (320, 64)])
def test_a_real_marina_with_five_times_the_objects_as_queries(real_data, tile, overlap):
    images = dota.read_split(real_data / "dota" / "scenes").images
    (labels,) = (image.objects for image in images if image.id == "P0706")
    labels = labels.with_corners(boxes_to_corners(labels.boxes))
    assert errors(labels, (1111, 1182), 100, tile, overlap) == (0, 0)


class Repeating(Oracle):
    """As a briefly trained model does, it spends its spare queries on the same objects again."""

    def detect(self, pixels):
        once = super().detect(pixels)
        boxes = np.resize(once.boxes, (self.queries, 5))
        boxes[len(once.boxes) :, :2] += self.rng.uniform(-3, 3, (self.queries - len(once.boxes), 2))
        return RawDetections(boxes, np.linspace(0.7, 0.2, self.queries), np.zeros(len(boxes), int))


@pytest.mark.parametrize(("kind", "columns"), [(Repeating, 4), (Oracle, 5)])
def test_a_tile_with_queries_to_spare_is_predicted_once(kind, columns):
    boxes = [(25 + 40 * x, 25 + 40 * y, 24, 24, 0) for x in range(columns) for y in range(6)]
    model = kind(Objects.from_boxes(boxes, "tree"), 60)
    settings = Settings(tile=256, overlap=64, queries=60, duplicate_iou=0.3)
    found = Predictor(model, settings, ["tree"]).predict(position_image(256, 256))
    assert (len(found), model.tiles) == (len(boxes), 1)
