import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from aerodet import api
from aerodet.data.benchmarks import BENCHMARKS, get_benchmark
from aerodet.data.catalog import load_dataset, register
from aerodet.errors import AerodetError
from tests import miniatures

# The protocol, the number of classes and the official indices of the miniatures' two classes.
EXPECTED = {
    "dota_v1": ("dota-v1.0", 15, [0, 6]),
    "dota_v1.5": ("dota-v1.5", 16, [0, 15]),
    "dota_v2": ("dota-v2.0", 18, [0, 17]),
    "dior_r": ("dior-r", 20, [0, 6]),
    "dior": ("coco", 20, [0, 6]),
    "aitod_v1": ("ai-tod", 8, [0, 7]),
    "aitod_v2": ("ai-tod", 8, [0, 6]),
}
NAMES = [f"{family}_{split}" for family in EXPECTED for split in ("train", "val", "test")]
NAMES += ["aitod_v1_trainval", "aitod_v2_trainval"]


@pytest.fixture(scope="module")
def all_miniatures(tmp_path_factory):
    root = tmp_path_factory.mktemp("datasets")
    miniatures.write_all(root)
    return root


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("name", NAMES)
def test_each_registered_name_loads(all_miniatures, monkeypatch, name):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(all_miniatures))
    family, _, split = name.rpartition("_")
    protocol, count, indices = EXPECTED[family]
    assert name in DatasetCatalog and MetadataCatalog.get(name).protocol == protocol
    records, classes = load_dataset(name)
    register(name, BENCHMARKS[name].read, protocol=protocol)  # forget what was read

    numbers = {"train": [1, 2], "val": [3, 4], "test": [5, 6], "trainval": [1, 2, 3, 4]}[split]
    assert [int(record["image_id"].lstrip("P")) for record in records] == numbers
    assert len(classes) == count
    for annotations in (record["annotations"] for record in records):
        if family.startswith("dota") and split == "test":
            assert not annotations
            continue
        assert [(a["category_id"], a["difficult"]) for a in annotations] == [
            (i, 0) for i in indices
        ]
        upright = protocol in ("coco", "ai-tod")
        assert annotations[1]["corners"][0] == ([60, 46] if upright else [60, 70])


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("dota_v1_val", "DOTA/val/labelTxt"),
        ("dota_v2_test", "DOTA-v2.0/test-dev/images"),
        ("dior_r_train", "DIOR/Annotations/Oriented Bounding Boxes"),
        ("aitod_v2_test", "AI-TOD/annotations/aitodv2_test.json"),
    ],
)
def test_a_missing_data_set_names_where_it_was_sought(root, name, place):
    with pytest.raises(AerodetError) as error:
        get_benchmark(name).read()
    assert str(root / place) in str(error.value)


def test_one_dota_version_never_stands_in_for_another(root):
    miniatures.write_split(root / "DOTA" / "val", {"P1": ["plane"]})
    assert list(get_benchmark("dota_v1_val").read().labels) == ["P1"]
    with pytest.raises(AerodetError, match="no labels found"):
        get_benchmark("dota_v1.5_val").read()
    miniatures.write_image(root / "DOTA" / "val" / "images" / "P2.png")
    with pytest.raises(AerodetError, match=r"has no P2.txt"):
        get_benchmark("dota_v1_val").read()


@pytest.mark.parametrize("family", ["dota_v1", "dior", "aitod_v1"])
def test_labels_are_read_without_the_images(root, family):
    miniatures.WRITERS[family](root)
    for image in [*root.rglob("*.png"), *root.rglob("*.jpg")]:
        image.unlink()
    assert list(map(len, get_benchmark(f"{family}_val").read_labels().values())) == [2, 2]
    with pytest.raises(AerodetError, match="is missing from"):
        get_benchmark(f"{family}_val").read()


def test_ai_tod_files_under_other_names(root):
    miniatures.write_aitod_v1(root)
    folder = root / "AI-TOD" / "annotations"
    file = (folder / "aitod_val_v1.json").rename(folder / "small_val_v1_1.0.json")
    assert get_benchmark("aitod_v1_val").read().image_ids == {"3": 3, "4": 4}
    miniatures.write(folder / "val.json", file.read_text())
    with pytest.raises(AerodetError, match=r"Name the right one aitod_val_v1.json"):
        get_benchmark("aitod_v1_val").read()


def test_training_on_a_benchmark_scores_on_its_val(tmp_path, monkeypatch):
    def stop(cfg, **_):
        raise AerodetError(f"{cfg.DATASETS.TRAIN[0]} then {cfg.DATASETS.TEST[0]}")

    miniatures.write_all(tmp_path / "sets")
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path / "sets"))
    monkeypatch.setattr("aerodet.training.Trainer", stop)
    with pytest.raises(AerodetError, match="dota_v1_train then dota_v1_val"):
        api.train("dota_v1_train", tmp_path, "igoformer")
