import cv2
import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data import transforms as T
from detectron2.structures import BoxMode

from aerodet.data.augmentation import ColorJitter, OneFlip, Rescale, Warp
from aerodet.data.catalog import record_objects, register_dota, to_instances
from aerodet.data.cutting import cut_scene
from aerodet.data.loader import training_batches, training_tiles
from aerodet.data.mapper import TileMapper
from aerodet.errors import AerodetError
from aerodet.geometry import Objects
from tests.models import tiny_config
from tests.oracles import assert_same_boxes

CAR = Objects.from_boxes([(30, 20, 40, 10, 30)], "car")
BLANK = np.zeros((100, 200, 3), np.uint8)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([T.HFlipTransform(200)], (170, 20, 40, 10, -30)),
        ([T.VFlipTransform(100)], (30, 80, 40, 10, -30)),
        ([T.HFlipTransform(200), T.VFlipTransform(100)], (170, 80, 40, 10, 30)),
        ([T.RotationTransform(100, 200, 90)], (20, 170, 40, 10, -60)),
        ([T.ResizeTransform(100, 200, 50, 100)], (15, 10, 20, 5, 30)),
        ([T.CropTransform(5, 2, 100, 60)], (25, 18, 40, 10, 30)),
    ],
)
def test_transforms_keep_the_angle(steps, expected):
    _, moved = TileMapper(classes=["car"], augmentations=steps).augment(BLANK, CAR)
    assert_same_boxes(moved.corners, [expected])
    assert_same_boxes(CAR.corners, [(30, 20, 40, 10, 30)])


def fill(shape, corners):
    canvas = np.zeros(shape, np.uint8)
    return cv2.fillPoly(
        canvas, list(((corners - 0.5) * 16).round().astype(np.int32)), (255,) * 3, shift=4
    )


@pytest.mark.parametrize("turns", ["quarter", "any"])
def test_labels_stay_on_their_pixels_under_all_augmentations(turns):
    cfg = tiny_config(
        "igoformer",
        INPUT__TURNS=turns,
        INPUT__SCALE_RANGE=(0.7, 1.5),
        INPUT__CROP__ENABLED=True,
        INPUT__CROP__SIZE=[0.7, 0.7],
    )
    mapper, ship = (
        TileMapper(cfg, classes=["a"]),
        Objects.from_boxes([(190, 130, 150, 50, 25)], "a"),
    )
    image = fill((240, 300, 3), ship.corners)
    for seed in range(20):
        np.random.seed(seed)
        pixels, moved = mapper.augment(image, ship)
        painted, labelled = pixels > 127, fill(pixels.shape, moved.corners) > 0
        assert (painted & labelled).sum() > 0.98 * painted.sum()
        assert (painted & labelled).sum() > 0.78 * labelled.sum()


def test_each_flip_and_none_are_equally_likely():
    np.random.seed(0)
    corners = [OneFlip().get_transform(BLANK).apply_coords(np.zeros((1, 2))) for _ in range(1000)]
    _, counts = np.unique(corners, axis=0, return_counts=True)
    np.testing.assert_allclose(counts, [250] * 4, atol=45)


def test_a_cut_object_is_kept_as_a_piece_or_by_mmrotates_rule():
    ship = Objects.from_boxes([(1020, 500, 80, 20, 30)], "ship")
    left, right = cut_scene("a.png", (1848, 1024), ship, 1024, 200, "clip")
    assert left.objects.boxes[0, 2:] == pytest.approx([50.39, 20, 30], abs=0.01)
    assert_same_boxes(right.objects.corners, [(196, 500, 80, 20, 30)])
    assert [len(t.objects) for t in cut_scene("a", (1848, 1024), ship, 1024, 200, "mmrotate")] == [
        0,
        1,
    ]


def test_a_label_that_leaves_the_scene_stays_whole_and_one_outside_goes():
    labels = Objects.from_boxes([(195, 50, 30, 20, 0), (-50, 50, 20, 10, 30)], "ship")
    (tile,) = cut_scene("a.png", (200, 100), labels, 1024, 200, "clip")
    assert_same_boxes(tile.objects.corners, [(195, 50, 30, 20, 0)])


def test_an_upright_model_gets_the_enclosing_box():
    boxes = to_instances(CAR, ["car"], (100, 200), oriented=False).gt_boxes.tensor
    torch.testing.assert_close(
        boxes, torch.tensor([[10.18, 5.67, 49.82, 34.33]]), atol=0.01, rtol=0
    )


def test_any_detectron2_record_can_be_read():
    annotations = [
        {"bbox": [0, 0, 5, 5], "bbox_mode": BoxMode.XYWH_ABS, "category_id": 0},
        {"bbox": [50, 50, 40, 10, 30], "bbox_mode": BoxMode.XYWHA_ABS, "category_id": 0},
    ]
    record = {"file_name": "a.png", "annotations": annotations}
    expected = [(2.5, 2.5, 5, 5, 0), (50, 50, 40, 10, 30)]
    assert_same_boxes(record_objects(record, ["car"]).corners, expected)
    annotations[1]["category_id"] = 7
    with pytest.raises(AerodetError, match="object 2: category_id 7"):
        record_objects(record, ["car"])


def test_dota_labels_become_a_detectron2_data_set(scenes):
    register_dota("generated", scenes / "train")
    first, *others = DatasetCatalog.get("generated")
    assert (first["image_id"], first["width"], len(others)) == ("scene000", 128, 3)
    assert MetadataCatalog.get("generated").thing_classes == ["boat", "truck", "wagon"]
    annotation = first["annotations"][0]
    assert_same_boxes(np.array([annotation["corners"]]), [annotation["bbox"]], 1e-3)


@pytest.mark.parametrize("factor", [0.01, 0.37, 0.5, 1.6])
def test_resizing_gives_detectron2s_pixels(factor):
    pixels = np.random.default_rng(0).integers(256, size=(50, 71, 3), dtype=np.uint8)[::-1]
    ours = Rescale(factor, factor).get_transform(pixels)
    theirs = T.ResizeTransform(50, 71, ours.new_h, ours.new_w)
    np.testing.assert_allclose(ours.apply_image(pixels), theirs.apply_image(pixels), atol=1)


def test_an_epoch_shows_every_tile_once_and_batches_do_not_depend_on_the_start(scenes):
    register_dota("generated", scenes / "train")
    cfg = tiny_config(
        "igoformer",
        DATASETS__TRAIN=["generated"],
        TILES__SIZE=96,
        TILES__OVERLAP=32,
        SOLVER__MAX_ITER=4,
    )
    tiles, _ = training_tiles(cfg)

    def samples(start):
        batches = training_batches(cfg, tiles, lambda t: (*t[:2], np.random.rand()), start)
        return [tuple(item) for batch in batches for item in batch]

    run = samples(0)
    assert len(tiles) == len({item[:2] for item in run[:16]}) == 16
    assert [item[:2] for item in run[:16]] != [item[:2] for item in run[16:]]
    assert samples(3) == run[24:]


@pytest.mark.parametrize("seed", range(4))
def test_a_warp_keeps_an_upright_box_tight_around_a_round_object(seed):
    pixels = cv2.ellipse(
        np.zeros((200, 200, 3), np.uint8), (120, 90), (30, 20), 0, 0, 360, (255,) * 3, -1
    )
    objects = Objects.from_boxes([(120.5, 90.5, 61, 41, 0)], "a")
    mapper = TileMapper(
        classes=["a"], augmentations=[Warp(200, (0.8, 1.2), "any")], round_objects=True
    )
    np.random.seed(seed)
    pixels, objects = mapper.augment(pixels, objects, focus=True)
    x, y, width, height = cv2.boundingRect((pixels[..., 0] > 127).astype(np.uint8))
    assert objects.corners[0, ::2].ravel() == pytest.approx([x, y, x + width, y + height], abs=1.2)


def test_colour_jitter_changes_the_data_and_leaves_nodata_black():
    pixels = np.full((8, 8, 3), (150, 100, 50), np.uint8)
    pixels[:4] = 0
    np.random.seed(0)
    jittered = ColorJitter(0.3).get_transform(pixels).apply_image(pixels)
    assert not jittered[:4].any() and (jittered[4:] != pixels[4:]).any()
