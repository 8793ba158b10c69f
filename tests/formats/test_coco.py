import json

import numpy as np
import pytest

from aerodet.data.layouts import read_labels, scoring_split, training_splits
from aerodet.errors import AerodetError
from tests.miniatures import ENVELOPES, QUADS, write, write_image


def coco(*annotations, file_name="a.png", width=200):
    return json.dumps(
        {
            "images": [{"id": 17, "file_name": file_name, "width": width, "height": 100}],
            "categories": [{"id": 10, "name": "storage_tank"}, {"id": 9, "name": "ship"}],
            "annotations": [{"image_id": 17, "category_id": 10} | a for a in annotations],
        }
    )


@pytest.mark.parametrize(
    ("annotation", "box"),
    [
        ({"bbox": [10, 10, 40, 20], "segmentation": []}, (30, 20, 40, 20, 0)),
        ({"bbox": [10, 10, 40, 20], "segmentation": {"counts": "x"}}, (30, 20, 40, 20, 0)),
        ({"bbox": [100, 50, 40, 20, 30]}, (100, 50, 40, 20, 30)),
        ({"bbox": [80, 40, 40, 20], "attributes": {"rotation": 330.0}}, (100, 50, 40, 20, 30)),
        (
            {"segmentation": [[60, 70, 92, 46, 98, 54], [66, 78, 70, 70, 80, 60]]},
            (79, 62, 40, 10, 36.87),
        ),
    ],
)
def test_kinds_of_box_need_no_image(tmp_path, annotation, box):
    labels = read_labels(write(tmp_path / "x.json", coco(annotation)))
    np.testing.assert_allclose(labels["a"].boxes, [box], atol=0.005)


def test_a_polygon_or_its_bbox_as_suits_the_model(tmp_path):
    file = write(tmp_path / "x.json", coco({"bbox": [60, 46, 38, 32], "segmentation": [QUADS[1]]}))
    assert read_labels(file)["a"].corners.ravel().tolist() == QUADS[1]
    assert (
        read_labels(file, kind="horizontal")["a"].corners[0, ::2].ravel().tolist() == ENVELOPES[1]
    )


@pytest.mark.parametrize("file_name", ["a.png", "images/a.png", "C:\\old\\images\\A.PNG"])
def test_ids_crowds_and_areas_are_kept(tmp_path, file_name):
    write_image(tmp_path / "images" / "a.png")
    crowd = {"bbox": [1, 1, 5, 5], "iscrowd": 1, "area": 12}
    write(tmp_path / "x.json", coco(crowd, {"bbox": [9, 9, 5, 5]}, file_name=file_name))
    assert scoring_split(tmp_path).classes == ("ship", "storage_tank")
    split = scoring_split(tmp_path, ["Storage Tank"])
    assert (split.image_ids, split.class_ids) == ({"a": 17}, {"Storage Tank": 10})
    assert (split.labels["a"].difficult[0], split.labels["a"].stated_areas[0]) == (1, 12)


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("annotations/{}.json", "images/{}"),
        ("{}.json", "{}/images"),
        ("{}/_annotations.coco.json", "{}"),
    ],
)
def test_each_split_finds_its_own_images(tmp_path, labels, images):
    paths = [write_image(tmp_path / images.format(split) / "a.png") for split in ("train", "val")]
    for split in "train", "val":
        write(tmp_path / labels.format(split), coco({"bbox": [1, 1, 5, 5]}))
    assert [split.images[0].path for split in training_splits(tmp_path)] == paths


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (coco({"bbox": [1, 1, 5]}), r"annotations\[0\]: 'bbox' has 3 values"),
        (coco({"bbox": [1, 1, -5, 5]}), "negative size"),
        (coco({"bbox": [1, 1, 5, 5], "image_id": 3}), "image_id 3"),
        (coco({"bbox": [1, 1, 5, 5], "category_id": 0}), "category_id 0"),
        (coco(*[{"bbox": [9, 9, 5, 5, 1.2]}] * 5), "radians"),
        (coco({"bbox": [1, 1, 5, 5]}, width=400), "400x100 image, but .* is 200x100"),
        (coco()[:-3], "x.json:1: not JSON"),
        (coco().encode("utf-16"), "x.json:1: not UTF-8"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    write_image(tmp_path / "a.png")
    write(tmp_path / "x.json", text)
    with pytest.raises(AerodetError, match=message):
        scoring_split(tmp_path)


def test_real_file_agrees_with_pycocotools(real_data):
    from pycocotools.coco import COCO

    folder = real_data / "nwpu_vhr10" / "val"
    split, reference = scoring_split(folder, kind="horizontal"), COCO(folder / "coco.json")
    assert len(split.images) == len(reference.imgs)
    for name, objects in split.labels.items():
        expected = reference.imgToAnns[split.image_ids[name]]
        start, end = objects.corners[:, 0], objects.corners[:, 2]
        np.testing.assert_allclose(np.hstack([start, end - start]), [a["bbox"] for a in expected])
        assert [split.class_ids[n] for n in objects.classes] == [a["category_id"] for a in expected]


def test_cvat_masks_are_objects_with_an_angle(tmp_path):
    diagonal = {"counts": [0, *[1, 100] * 29, 1, 17070], "size": [100, 200]}
    mask = {"bbox": [0, 0, 30, 30], "segmentation": diagonal, "iscrowd": 1}
    beside_a_box = coco(mask | {"attributes": {"occluded": False}}, {"bbox": [1, 1, 5, 5]})
    for text in coco(mask), beside_a_box:
        objects = read_labels(write(tmp_path / "x.json", text))["a"]
        assert not objects.difficult.any()
        np.testing.assert_allclose(objects.boxes[0], [15, 15, 42.43, 1.41, -45], atol=0.01)


def test_a_parent_category_and_the_key_filename(tmp_path):
    write_image(tmp_path / "a.png")
    text = coco({"bbox": [1, 1, 5, 5]}).replace("file_name", "filename")
    write(tmp_path / "x.json", text.replace('"id": 10,', '"id": 10, "supercategory": "ship",'))
    assert scoring_split(tmp_path).classes == ("storage_tank",)
