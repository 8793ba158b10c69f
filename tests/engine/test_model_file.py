import json
import pickle
import zlib

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load, save_file

import aerodet
from aerodet.engine import model_file
from aerodet.engine.model_file import ModelFile, save_model
from aerodet.engine.torch_backend import build_predictor
from aerodet.errors import AerodetError
from tests.models import MODELS, tiny_config, tiny_model

CLASSES = ["storage tank", "3", "自転車"]


@pytest.fixture
def path(tmp_path):
    save_model(
        path := tmp_path / "model.safetensors",
        tiny_model("igoformer"),
        tiny_config("igoformer"),
        CLASSES,
    )
    return path


@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_model_predicts_as_the_saved_one_did(tmp_path, name):
    # Both values equal Detectron2's own defaults, which the file otherwise leaves out.
    settings = {"MODEL__PIXEL_STD": [1.0, 1.0, 1.0], "TEST__DETECTIONS_PER_IMAGE": 100}
    cfg, model = tiny_config(name, **settings), tiny_model(name, shaken=True, **settings).eval()
    save_model(tmp_path / "model.safetensors", model, cfg, CLASSES)
    loaded = aerodet.load(tmp_path, "cpu", ["MODEL.PRECISION", "fp32"])
    image = np.random.default_rng(0).integers(256, size=(70, 90, 3), dtype=np.uint8)
    expected, found = (p.predict(image, 0) for p in (build_predictor(cfg, model, CLASSES), loaded))
    assert (loaded.classes, loaded.settings.max_detections) == (CLASSES, 100)
    assert len(found)
    np.testing.assert_array_equal(found.corners, expected.corners)


# The names and shapes of the tensors in released model files, as a checksum.
RELEASED = {
    "igoformer": 3965785068,
    "igoformer-small": 2169618860,
    "qodetr": 3507388506,
    "qodetr-small": 2287629937,
    "qodetr/small_baseline.yaml": 1320423287,
    "igoformer/ablations/table4_baseline.yaml": 145535745,
}


@pytest.mark.parametrize("name", RELEASED)
def test_released_files_still_fit_the_models(name):
    """If this fails, migrate the files of format version 1 when they are loaded."""
    shapes = {key: list(value.shape) for key, value in tiny_model(name).state_dict().items()}
    assert zlib.crc32(json.dumps(shapes, sort_keys=True).encode()) == RELEASED[name]


def test_weights_of_another_model_are_refused(path):
    for other, message in [
        ({"MODEL__IGOFORMER__NUM_STAGES": 3}, "decoder.stages.2.* is missing"),
        ({"MODEL__IGOFORMER__NUM_STAGES": 1}, "is not in the model"),
        ({"MODEL__NUM_CLASSES": 4}, r"classifier.weight is \(3, 32\) but should be \(4, 32\)"),
    ]:
        with pytest.raises(AerodetError, match=message):
            ModelFile.open(path).load_into(tiny_model("igoformer", **other))


def test_other_files_are_refused(path, tmp_path):
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-100])
    (tmp_path / "pickle").write_bytes(pickle.dumps({"model": {}}))
    save_file({"weight": torch.ones(1)}, tmp_path / "foreign")
    for name in "cut", "pickle", "foreign":
        with pytest.raises(AerodetError, match="not an aerodet model file"):
            aerodet.load(tmp_path / name)
    save_file({}, tmp_path / "newer", {"aerodet": json.dumps({"format_version": 99})})
    with pytest.raises(AerodetError, match="Upgrade aerodet"):
        aerodet.load(tmp_path / "newer")


def test_a_failed_save_keeps_the_earlier_file(path, monkeypatch):
    def full_disk(_, target, __):
        target.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(model_file, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        save_model(path, tiny_model("igoformer"), tiny_config("igoformer"), CLASSES)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


@pytest.mark.parametrize("released", [False, True])
def test_a_file_whose_second_half_is_zeros_is_refused(path, released):
    if released:  # which has no checksums
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["aerodet"])
        del header["checksums"]
        save_file(load(path.read_bytes()), path, {"aerodet": json.dumps(header)})
    assert ModelFile.open(path).tensors("model")
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(AerodetError, match="is damaged"):
        aerodet.load(path)


def test_one_changed_bit_is_noticed(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(AerodetError, match="is damaged"):
        aerodet.load(path)


@pytest.mark.parametrize("frozen", [False, True])
def test_frozen_and_trained_norms_take_each_others_weights(tmp_path, frozen):
    source = tiny_model("igoformer-small", shaken=True, MODEL__TIMM__FREEZE_NORMS=frozen)
    save_model(path := tmp_path / "a.safetensors", source, tiny_config("igoformer-small"), "abc")
    ModelFile.open(path).load_into(
        model := tiny_model("igoformer-small", MODEL__TIMM__FREEZE_NORMS=not frozen)
    )
    saved, loaded = source.state_dict(), model.state_dict()
    assert saved.keys() != loaded.keys()
    assert all(torch.equal(saved[key], loaded[key]) for key in saved.keys() & loaded.keys())
