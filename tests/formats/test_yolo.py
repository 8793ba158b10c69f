import numpy as np
import pytest

from aerodet.data.layouts import find_splits, read_labels, scoring_split, training_splits
from aerodet.errors import AerodetError
from tests.miniatures import write, write_image

LINE = "0 0.5 0.5 0.2 0.2"


def data_set(root, text=LINE, names="names: [ship, storage tank]"):
    for split in "train", "val":
        write_image(root / "images" / split / f"{split} 1.png")
        write(root / "labels" / split / f"{split} 1.txt", text)
    write(root / "data.yaml", f"train: images/train\nval: images/val\n{names}\n")
    return root


@pytest.mark.parametrize(
    ("line", "box"),
    [
        ("0 0.2 0.5 0.4 0.2 0.43 0.28 0.23 0.58", (63, 39, 50, 10, 36.87)),
        ("0 0.9 0.4 1.05 0.4 1.05 0.6 0.9 0.6", (195, 50, 30, 20, 0)),
        (f"{LINE}\n{LINE}", (100, 50, 40, 20, 0)),
        ("0 0.2 0.5 0.3 0.35 0.4 0.2 0.43 0.28 0.3 0.4 0.23 0.58", (63, 39, 50, 10, 36.87)),
    ],
)
def test_corners_are_scaled_before_a_box_is_fitted(tmp_path, line, box):
    (image,) = scoring_split(data_set(tmp_path, line)).images
    np.testing.assert_allclose(image.objects.boxes, [box], atol=0.005)


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        ("names:\n\t1: no\n\t0: 007", ("007", "no")),
        ("nc: 2", ("class_0", "class_1")),
        ("path: ../datasets/elsewhere\nnc: 1\nnames: ['a b']\ntest: missing", ("a b",)),
    ],
)
def test_ways_to_name_classes(tmp_path, names, classes):
    assert training_splits(data_set(tmp_path, names=names) / "data.yaml")[0].classes == classes


@pytest.mark.parametrize(
    ("text", "names", "message"),
    [
        ("2 0.5 0.5 0.2 0.2", "names: [a, b]", r"1.txt:1: unknown class 2.*0 a, 1 b"),
        (f"{LINE} 0.9", "nc: 1", "1.txt:1: 6 fields"),
        ("0 10 10 50 10 50 30 10 30", "nc: 1", "1.txt:1: 50 is far outside"),
        (LINE, "nc: 3\nnames: [a]", "'nc' is 3"),
        (LINE, "names: [a\nnc: 1", "data.yaml:4: not valid YAML"),
    ],
)
def test_faults_are_named(tmp_path, text, names, message):
    with pytest.raises(AerodetError, match=message):
        training_splits(data_set(tmp_path, text, names))


def test_the_yaml_runs_nothing(tmp_path):
    names = f"names: [a]\ndownload: !!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']"
    training_splits(data_set(tmp_path, names=names))
    assert not (tmp_path / "ran").exists()


def test_roboflow_folders_and_lists_of_images(tmp_path):
    for split in "train", "valid":
        write_image(tmp_path / split / "images" / f"{split}.jpg")
        write(tmp_path / split / "labels" / f"{split}.txt", LINE)
    write(tmp_path / "list.txt", ".\\valid\\images\\valid.jpg\r\n")
    for val in "../valid/images", "list.txt", "[valid]", "[valid, list.txt]":
        write(tmp_path / "data.yaml", f"train: ../train/images\nval: {val}\nnames: [ship]")
        for split, name in zip(training_splits(tmp_path), ("train", "valid"), strict=True):
            assert {k: v.classes.tolist() for k, v in split.labels.items()} == {name: ["ship"]}
    assert scoring_split(tmp_path / "valid").classes == ("ship",)


def test_labelimg_folder_with_classes_txt(tmp_path):
    write_image(tmp_path / "a.jpg")
    write(tmp_path / "a.txt", "1 0.5 0.5 0.2 0.2")
    write(tmp_path / "classes.txt", "ship\nstorage tank\n")
    assert find_splits(tmp_path)["all"].kind == "horizontal"
    assert read_labels(tmp_path)["a"].classes.tolist() == ["storage tank"]
    (tmp_path / "a.jpg").unlink()
    with pytest.raises(AerodetError, match="need its size"):
        read_labels(tmp_path)


def test_real_files(real_data):
    root = real_data / "formats" / "yolo_obb"
    for split, folder in zip(training_splits(root), ("train", "val"), strict=True):
        assert len(split.images) == 4
        for image in split.images:
            table = np.loadtxt(root / "labels" / folder / f"{image.id}.txt", ndmin=2)
            np.testing.assert_allclose(image.objects.corners.reshape(-1, 8), table[:, 1:] * 1024)


@pytest.mark.parametrize(
    ("end", "names"),
    [
        ("0.4 0.5 0.6 0.5", "kpt_shape: [2, 2]\nnc: 1"),
        ("0.4 0.5 2 0 0 0", "nc: 1"),
        ("0.91 1", "nc: 1"),
        ("0.91 17", "nc: 1"),
    ],
)
def test_keypoints_and_track_ids_are_no_corners(tmp_path, end, names):
    root = data_set(tmp_path, f"{LINE} {end}\n0 0.1 0.1 0.1 0.1 {end}", names)
    assert scoring_split(root).labels["val 1"].boxes[0].tolist() == [100, 50, 40, 20, 0]
    assert find_splits(root)["val"].kind == "horizontal"


@pytest.mark.parametrize(
    ("end", "message"),
    [("0.6 -0.8", "triangle or .* cosine"), ("120", "angle"), ("0.9 1", "triangle or .* track id")],
)
def test_ambiguous_lines_name_their_forms(tmp_path, end, message):
    write_image(tmp_path / "a.png")
    write(tmp_path / "a.txt", f"{LINE} {end}")
    with pytest.raises(AerodetError, match=f"a.txt:1: .*{message}"):
        read_labels(tmp_path)


def test_class_lists_of_other_tools(tmp_path):
    write_image(tmp_path / "images/a.png")
    write(tmp_path / "labels/a.txt", "1 0.5 0.5 0.2 0.2")
    write(tmp_path / "classes.txt", "car\n\nship\n")
    with pytest.raises(AerodetError, match=r"classes.txt:2: the line is blank"):
        read_labels(tmp_path)
    categories = '[{"id": 1, "name": "car"}, {"id": 0, "name": "ship"}]'
    write(tmp_path / "notes.json", f'{{"categories": {categories}}}')
    assert read_labels(tmp_path)["a"].classes.tolist() == ["car"]


def test_darknet_splits_as_cvat_exports_them(tmp_path):
    for split in "Train", "Validation":
        write_image(tmp_path / f"obj_{split}_data/{split}.png")
        write(tmp_path / f"obj_{split}_data/{split}.txt", LINE)
        write(tmp_path / f"{split}.txt", f"data/obj_{split}_data/{split}.png\n")
    write(tmp_path / "obj.data", "Train = data/Train.txt\nValidation = data/Validation.txt\n")
    write(tmp_path / "obj.names", "ship\n\n")
    splits = [source.read() for source in find_splits(tmp_path).values()]
    assert [(*s.labels, *s.classes) for s in splits] == [("Train", "ship"), ("Validation", "ship")]
