import json

import numpy as np
import pytest

from aerodet.data.layouts import find_splits, scoring_split
from aerodet.errors import AerodetError
from aerodet.formats.choices import LabelOptions
from aerodet.geometry.boxes import envelopes
from tests.miniatures import (
    ENVELOPES,
    QUADS,
    TOOL_FORMATS,
    element,
    tool_labels,
    write,
    write_geotiff,
    write_image,
)


def bounds(folder, **options):
    (image,) = scoring_split(folder, options=LabelOptions(**options)).images
    return envelopes(image.objects.corners).round(2).tolist()


@pytest.mark.parametrize("name", TOOL_FORMATS)
@pytest.mark.parametrize("split", ["", "val"])
def test_each_format_is_recognised_and_read(tmp_path, caplog, name, split):
    caplog.set_level("INFO")
    write_image(tmp_path / split / "images" / "a.tif")
    for path, text in tool_labels(name).items():
        write(tmp_path / split / path, text)
    objects = scoring_split(tmp_path).labels["a"]
    assert "--format" not in caplog.text  # no other reader claims the files
    assert objects.classes.tolist() == ["car" if name == "visdrone" else "ship"] * 2
    np.testing.assert_allclose(envelopes(objects.corners), ENVELOPES, atol=0.01)
    if name not in ("csv", "visdrone"):
        np.testing.assert_allclose(objects.corners.reshape(2, 8), QUADS, atol=0.01)


def test_visdrone_splits_and_ignored_regions(tmp_path):
    for split in "train", "val":
        write_image(tmp_path / f"VisDrone2019-DET-{split}/images/a.jpg")
        for path, text in tool_labels("visdrone").items():
            write(tmp_path / f"VisDrone2019-DET-{split}" / path, text)
    assert list(find_splits(tmp_path)) == ["train", "val"]
    assert scoring_split(tmp_path).images[0].area.bounds == (0, 0, 150, 100)


@pytest.mark.parametrize(("writer", "half"), [(write_image, 2), (write_geotiff, 4)])
def test_labelme_circles_and_points(tmp_path, writer, half):
    writer(tmp_path / "a.tif")
    shapes = [
        {"label": "tank", "shape_type": "circle", "points": [[50, 50], [53, 54]]},
        {"label": "seal", "shape_type": "point", "points": [[20, 20]]},
    ]
    write(tmp_path / "a.json", json.dumps({"shapes": shapes, "imagePath": "a.tif"}))
    point = [20 - half, 20 - half, 20 + half, 20 + half]
    assert bounds(tmp_path, point_size=4) == [[45, 45, 55, 55], point]
    with pytest.raises(AerodetError, match=r"a.json, shapes\[1\]: is a point.*--point-size"):
        bounds(tmp_path)


def test_labelme_groups_are_one_object(tmp_path):
    write_image(tmp_path / "a.png")
    shapes = [
        {"label": label, "shape_type": "polygon", "group_id": group}
        | {"points": [[x, 0], [x + 20, 0], [x + 20, 9], [x, 9]]}
        for label, group, x in [("a", 0, 0), ("a", 1, 90), ("a", 0, 30), ("__ignore__", None, 0)]
    ]
    write(tmp_path / "a.json", json.dumps({"shapes": shapes, "imagePath": "a.png"}))
    assert bounds(tmp_path) == [[0, 0, 50, 9], [90, 0, 110, 9]]


def test_cvat_subsets_ellipses_and_masks(tmp_path):
    shapes = (
        '<ellipse label="a" cx="50" cy="40" rx="20" ry="5" rotation="90"/>'
        '<mask label="a" rle="1, 3, 1, 3, 1, 3" left="100" top="20" width="4" height="3"/>'
    )
    images = (f'<image name="a.png" subset="{s}">{shapes}</image>' for s in ("Train", "Validation"))
    write(tmp_path / "annotations.xml", f"<annotations>{''.join(images)}</annotations>")
    paths = [write_image(tmp_path / "images" / s / "a.png") for s in ("Train", "Validation")]
    assert [source.read().images[0].path for source in find_splits(tmp_path).values()] == paths
    assert bounds(tmp_path) == [[45, 20, 55, 60], [101, 20, 104, 23]]


def test_label_studio_uses_only_submitted_work(tmp_path):
    def annotation(x, **more):
        region = {"id": "r", "original_width": 200, "original_height": 100}
        box = {"x": x, "y": 10, "width": 10, "height": 10}
        return {"result": [region | {"value": box}, region | {"value": {"labels": ["a"]}}]} | more

    work = {"a b": [annotation(5), annotation(20), annotation(50, was_cancelled=True)], "c": []}
    tasks = [
        {"data": {"image": f"/data/local-files/?d=old/{name.replace(' ', '%20')}.png"}}
        | {"annotations": annotations, "predictions": [annotation(70)]}
        for name, annotations in work.items()
    ]
    for name in work:
        write_image(tmp_path / f"{name}.png")
    write(tmp_path / "export.json", json.dumps(tasks))
    assert bounds(tmp_path) == [[40, 10, 60, 20]]


def test_csv_as_a_spreadsheet_saves_it(tmp_path):
    for name in "ab":
        write_image(tmp_path / f"{name}.png")
    text = "\ufeffSurvey\nImage;Art;XMin;YMin;XMax;YMax\r\na.png;'=1;1,5;2;30;40\r\nb.png;;;;;\r\n"
    write(tmp_path / "boxes.csv", text)
    labels = scoring_split(tmp_path, options=LabelOptions(class_field="Art")).labels
    assert envelopes(labels["a"].corners).tolist() == [[1.5, 2, 30, 40]]
    assert (labels["a"].classes.tolist(), len(labels["b"])) == (["=1"], 0)


def test_x_anylabelings_ellipse_is_found_among_thousands_of_shapes(tmp_path):
    write_image(tmp_path / "a.png")
    points = np.reshape(QUADS[1], (4, 2)).tolist()
    shape = {"label": "ship", "shape_type": "ellipse", "points": points, "description": "x" * 600}
    write(tmp_path / "a.json", json.dumps({"shapes": [shape] * 2000, "imagePath": "a.png"}))
    assert bounds(tmp_path) == [ENVELOPES[1]] * 2000


@pytest.mark.parametrize(("bow", "first_side"), [((49, 20), [50, 20]), ((12, 21), [10, 20])])
def test_an_hrsc_ship_starts_at_its_bow(tmp_path, bow, first_side):
    write_image(tmp_path / "AllImages/a.bmp")
    box = {"mbox_cx": 30, "mbox_cy": 20, "mbox_w": 40, "mbox_h": 20, "mbox_ang": 0}
    ship = element("HRSC_Object", **box, header_x=bow[0], header_y=bow[1])
    write(tmp_path / "Annotations/a.xml", element("HRSC_Image", HRSC_Objects=ship))
    assert scoring_split(tmp_path).labels["a"].corners[0, :2].mean(0).tolist() == first_side


def test_fair1ms_train_split_is_read_from_its_parts(tmp_path):
    for folder in "train/part1", "train/part2", "validation":
        write_image(tmp_path / folder / "images/a.tif")
        write(tmp_path / folder / "labelXml/a.xml", tool_labels("fair1m")["labelXml/a.xml"])
    splits = {name: source.read().labels for name, source in find_splits(tmp_path).items()}
    assert {name: list(labels) for name, labels in splits.items()} == {
        "train": ["part1/a", "part2/a"],
        "val": ["a"],
    }


@pytest.mark.parametrize("separator", [",", ";", "\t", ", "])
def test_roboflows_table_without_a_header_is_read(tmp_path, separator):
    write_image(tmp_path / "a.rf.01.jpg")
    write(
        tmp_path / "_annotations.csv",
        "\n\na.rf.01.jpg,10,10,50,30,ship\n\n".replace(",", separator),
    )
    assert bounds(tmp_path) == [ENVELOPES[0]]
