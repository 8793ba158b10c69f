from multiprocessing import get_context

import cv2
import numpy as np
import pytest

from aerodet.data.cutting import Tile
from aerodet.data.mosaic import MAX_PIECES, mosaic, partner_chances
from aerodet.data.tile_cache import TileCache
from aerodet.geometry import Objects
from aerodet.scenes.tiles import Window


def painted(rng, number, size):
    """An image that is black but for one object, whose grey is its class."""
    box = [*rng.uniform(20, np.subtract(size[::-1], 20)), 24, 10, rng.uniform(-90, 90)]
    objects, pixels = Objects.from_boxes([box], str(number)), np.zeros((*size, 3), np.uint8)
    cv2.fillPoly(pixels, (16 * objects.corners - 8).round().astype(np.int32), [number] * 3, shift=4)
    return pixels, objects


@pytest.mark.parametrize(("size", "pieces"), [((160, 160), 4), ((300, 640), 6), ((1024, 800), 9)])
def test_each_piece_shows_an_object_where_its_label_is(size, pieces):
    rng = np.random.default_rng(0)
    for seed in range(5):
        np.random.seed(seed)
        sizes = [size, *rng.integers(50, 700, (MAX_PIECES - 1, 2))]
        pixels, objects = mosaic((painted(rng, n, s) for n, s in enumerate(sizes, 1)), "clip")
        assert pixels.shape == (*size, 3)
        assert len(objects) == pieces
        for name, box in zip(objects.classes, objects.boxes, strict=True):
            rows, columns = np.nonzero(pixels[..., 0] == int(name))
            assert [columns.mean() + 0.5, rows.mean() + 0.5] == pytest.approx(box[:2], abs=0.75)
            assert box[2:4] == pytest.approx([24, 10], abs=0.6)


def test_a_single_pixel_without_objects():
    empty = np.ones((1, 1, 3), np.uint8), Objects.empty()
    pixels, objects = mosaic(iter([empty] * MAX_PIECES), "clip")
    assert (pixels.tolist(), len(objects)) == ([[[1, 1, 1]]], 0)


def test_tiles_with_rare_classes_give_more_pieces_and_empty_ones_none():
    def tile(*names):
        return Tile("", None, Objects.from_boxes(np.ones((len(names), 5)), list(names)))

    chances = partner_chances([tile("rare"), *[tile("common")] * 4, tile()])
    assert chances == pytest.approx(np.array([2, 1, 1, 1, 1, 0]) / 6)
    assert partner_chances([tile(), tile()]) == pytest.approx([0.5, 0.5])


def test_forked_processes_share_the_cache_and_cannot_spoil_it():
    tiles = [Tile(name, Window(0, 0, 7, 5), None) for name in "abc"]
    cache, images = TileCache(tiles[:2]), np.random.default_rng(0).integers(256, size=(3, 5, 7, 3))

    def read(tile):
        return images["abc".index(tile.file_name)].astype(np.uint8)

    child = get_context("fork").Process(target=lambda: [cache.get(t, read) for t in tiles[::-1]])
    child.start()
    child.join()
    cache.get(tiles[0], None)[:] = 0
    np.testing.assert_array_equal([cache.get(tile, None) for tile in tiles[:2]], images[:2])
    assert cache.get(tiles[2], lambda _: "read again") == "read again"
