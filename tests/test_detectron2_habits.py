"""What users of Detectron2 are used to doing, written as they would write it."""

import argparse
import fractions
import json
import logging
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode, get_cfg
from detectron2.data import (
    DatasetCatalog,
    MetadataCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
)
from detectron2.engine import DefaultPredictor, DefaultTrainer, default_setup
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator
from detectron2.modeling import META_ARCH_REGISTRY, build_model
from detectron2.structures import Boxes, BoxMode, Instances

import aerodet
from aerodet import api, registry
from aerodet.config import CONFIGS, add_aerodet_config, flatten
from aerodet.data.catalog import load_split, predicted_objects, register_dota
from aerodet.engine import Trainer
from aerodet.engine.model_file import save_model
from aerodet.errors import AerodetError
from aerodet.geometry.boxes import boxes_to_corners, envelopes
from aerodet.modeling.structures import Predictions, Targets
from igoformer import add_igoformer_config
from qodetr import add_qodetr_config
from tests.models import TINY, tiny_model, tiny_settings

ADD_CONFIG = {"igoformer": add_igoformer_config, "qodetr": add_qodetr_config}
STOCK = Path(find_spec("detectron2").origin).parent / "model_zoo/configs"
EXAMPLE = Path(__file__).parents[1] / "projects/Extending"
CLASSES = ["boat", "truck", "wagon"]


@pytest.fixture(scope="module", autouse=True)
def datasets(scenes):
    """`mine_*` have rotated boxes, and `upright_*` are plain dataset dicts."""
    for split in "train", "val":
        register_dota(f"mine_{split}", scenes / split, CLASSES)
        records = [
            {"file_name": str(image.path), "image_id": number, "height": 128, "width": 128}
            | {
                "annotations": [
                    {"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "category_id": CLASSES.index(name)}
                    for box, name in zip(
                        envelopes(image.objects.corners).tolist(),
                        image.objects.classes,
                        strict=True,
                    )
                ]
            }
            for number, image in enumerate(load_split(f"mine_{split}").images)
        ]
        DatasetCatalog.register(f"upright_{split}", records.copy)
        MetadataCatalog.get(f"upright_{split}").thing_classes = CLASSES
    yield
    for split in "train", "val":
        DatasetCatalog.remove(f"upright_{split}")


@pytest.fixture
def setup(tmp_path):
    def build(model="igoformer", *options):
        cfg = get_cfg()
        ADD_CONFIG[model](cfg)
        cfg.merge_from_file(str(CONFIGS / model / "small.yaml"))
        known = dict(flatten(cfg))
        cfg.merge_from_list([part for pair in TINY.items() if pair[0] in known for part in pair])
        cfg.merge_from_list(["SOLVER.MAX_ITER", 2, "SOLVER.IMS_PER_BATCH", 2, *options])
        data = "mine" if model == "igoformer" else "upright"
        cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (f"{data}_train",), (f"{data}_val",)
        cfg.MODEL.NUM_CLASSES, cfg.OUTPUT_DIR = 3, str(tmp_path / "run")
        return cfg

    return build


def same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=0, rtol=0)


# Configs


def test_merge_from_file_reads_every_shipped_config_as_our_loader_does():
    paths = [*CONFIGS.rglob("*.yaml"), EXAMPLE / "config.yaml"]
    assert len(paths) > 50
    for path in paths:
        cfg = get_cfg()
        ADD_CONFIG[
            "qodetr" if path.parent.match("qodetr") or path.match("qodetr/*/*") else "igoformer"
        ](cfg)
        cfg.merge_from_file(str(path))
        assert dict(flatten(cfg)).items() <= dict(flatten(api.get_config(path))).items(), path


@pytest.mark.parametrize("model", ADD_CONFIG)
def test_a_runs_config_loads_with_only_its_own_models_keys(model, scenes, tmp_path):
    api.train(scenes, tmp_path, f"{model}-small", overrides=tiny_settings(SOLVER__MAX_ITER=1))
    cfg = get_cfg()
    ADD_CONFIG[model](cfg)
    cfg.merge_from_file(str(tmp_path / "config.yaml"))
    assert json.loads(cfg.TEST.PROVENANCE)["trained"]
    ours = api.get_config(tmp_path / "config.yaml")
    assert dict(flatten(cfg)).items() <= dict(flatten(ours)).items()


@pytest.mark.parametrize(
    ("key", "value", "replacement"),
    [
        ("SOLVER.AMP.ENABLED", True, "MODEL.PRECISION"),
        ("SOLVER.CLIP_GRADIENTS.ENABLED", True, "SOLVER.CLIP_NORM"),
        ("INPUT.MIN_SIZE_TRAIN", (640, 800), "TILES.SIZE"),
        ("MODEL.RESNETS.DEPTH", 101, "MODEL.TIMM.NAME"),
        ("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.5, "a filter"),
    ],
)
def test_a_key_without_effect_is_reported(setup, caplog, key, value, replacement):
    Trainer(setup())
    assert "no effect" not in caplog.text
    Trainer(setup("igoformer", key, value))
    assert f"{key} has no effect here. Use {replacement}" in caplog.text


# Weights


@pytest.mark.parametrize("model", ADD_CONFIG)
def test_training_starts_from_a_detection_checkpointers_file(setup, tmp_path, model):
    source = tiny_model(f"{model}-small", shaken=True)
    optimizer = torch.optim.AdamW(source.parameters())
    DetectionCheckpointer(source, tmp_path, optimizer=optimizer).save("a", best=np.float64(0.5))
    same_weights(Trainer(setup(model, "MODEL.WEIGHTS", str(tmp_path / "a.pth"))).model, source)


def test_a_checkpoint_of_other_classes_gives_all_but_its_class_layers(setup, tmp_path):
    source = tiny_model("igoformer-small", shaken=True, MODEL__NUM_CLASSES=15)
    DetectionCheckpointer(source, tmp_path).save("a")
    tuned = Trainer(setup("igoformer", "MODEL.WEIGHTS", str(tmp_path / "a.pth"))).model.state_dict()
    for key, value in source.state_dict().items():
        assert torch.equal(tuned[key], value) == (".classifier." not in key), key


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pth", {"model": {}, "note": fractions.Fraction(1, 2)}, "could run code"),
        ("a.pth", [1, 2], "not a checkpoint"),
        ("a.pth", {"conv1.weight": torch.zeros(1)}, "go in MODEL.TIMM.WEIGHTS"),
        ("a.pkl", {}, "is a pickle"),
    ],
)
def test_other_weights_are_refused(setup, tmp_path, name, content, message):
    torch.save(content, tmp_path / name)
    with pytest.raises(AerodetError, match=message):
        Trainer(setup("igoformer", "MODEL.WEIGHTS", str(tmp_path / name)))


@pytest.mark.parametrize(
    ("model", "scale"), [("igoformer", 1.0), ("igoformer", 1.5), ("qodetr", 0.75)]
)
def test_default_predictor_gives_our_boxes(setup, scenes, tmp_path, aerodet_command, model, scale):
    Trainer(setup(model, "INPUT.SCALE", scale, "SOLVER.BASE_LR", 0.01)).train()
    aerodet_command("export", tmp_path / "run", "--out", tmp_path / "model.pth")
    cfg = get_cfg()
    ADD_CONFIG[model](cfg)
    cfg.merge_from_file(str(tmp_path / "run/config.yaml"))
    cfg.MODEL.WEIGHTS = str(tmp_path / "model.pth")
    image = cv2.imread(str(scenes / "val/images/scene000.tif"))
    theirs = predicted_objects(DefaultPredictor(cfg)(image)["instances"], CLASSES)

    keep_all = ["TEST.MIN_SCORE", 0, "TEST.DUPLICATE_IOU", 1, "TILES.SUBDIVIDE", False]
    for file in "run", "model.pth":
        loaded = aerodet.load(tmp_path / file, overrides=[*keep_all, "MODEL.PRECISION", "fp32"])
        ours = loaded.predict(image[..., ::-1], 0)
        assert len(ours) == len(theirs) == 20
        gaps = np.abs(ours.corners[:, None] - theirs.corners).max((2, 3))
        assert gaps.min(1).max() < 0.1
        np.testing.assert_allclose(ours.scores, theirs.scores, atol=1e-3)


def test_default_predictor_does_not_shrink_a_tile_unasked(setup):
    cfg, image = setup("igoformer", "INPUT.MIN_SIZE_TEST", 800), np.zeros((64, 64, 3), np.uint8)
    with pytest.raises(AerodetError, match=r"MIN_SIZE_TEST .* Set it to 0"):
        DefaultPredictor(cfg)(image)
    cfg.INPUT.MIN_SIZE_TEST = 96
    assert DefaultPredictor(cfg)(image)["instances"].image_size == (64, 64)


def test_default_predictor_says_how_to_get_a_pth(setup):
    with pytest.raises(AerodetError, match="aerodet export"):
        DefaultPredictor(setup("qodetr", "MODEL.WEIGHTS", "run/model.safetensors"))


def test_a_checkpoint_without_a_config_is_not_a_whole_model(tmp_path):
    DetectionCheckpointer(tiny_model("qodetr"), tmp_path).save("a")
    with pytest.raises(AerodetError, match="weights but no config"):
        aerodet.load(tmp_path / "a.pth")


# Training


def test_the_usual_training_script(setup, monkeypatch):
    monkeypatch.setattr("detectron2.engine.defaults.collect_env_info", str)  # it takes seconds
    monkeypatch.setattr(
        "detectron2.engine.defaults.setup_logger", lambda *_, **__: logging.getLogger()
    )
    cfg = setup()
    cfg.freeze()
    default_setup(cfg, argparse.Namespace())
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.train()
    trainer.checkpointer.save("model_final")

    model = Trainer.build_model(cfg)
    DetectionCheckpointer(model).resume_or_load(f"{cfg.OUTPUT_DIR}/model_final.pth", resume=False)
    same_weights(model, trainer.model)
    assert "AP50-boat" in Trainer.test(cfg, model)["default"]


def test_overriding_build_model(setup, tmp_path):
    class Frozen(Trainer):
        @classmethod
        def build_model(cls, cfg):
            model = build_model(cfg)
            model.backbone.requires_grad_(False)
            return model

    source = tiny_model("igoformer-small", shaken=True)
    save_model(tmp_path / "a.safetensors", source, setup(), CLASSES)
    trainer = Frozen(setup("igoformer", "MODEL.WEIGHTS", str(tmp_path / "a.safetensors")))
    trainer.train()
    same_weights(trainer.model.backbone, source.backbone)


def test_overriding_build_train_loader(setup, caplog):
    class Whole(Trainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return build_detection_train_loader(cfg)

    trainer, shapes = Whole(setup("qodetr", "INPUT.MIN_SIZE_TRAIN", (96,))), []
    trainer.model.register_forward_pre_hook(lambda _, x: shapes.append(x[0][0]["image"].shape))
    trainer.train()
    assert shapes[:2] == [(3, 96, 96)] * 2
    assert "no effect" not in caplog.text


def test_overriding_build_lr_scheduler_also_holds_after_resuming(setup):
    class Halving(Trainer):
        @classmethod
        def build_lr_scheduler(cls, cfg, optimizer):
            return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def stop_in_step_3(_, done, __):
        if done == 3:
            raise KeyboardInterrupt

    cfg = setup("igoformer", "SOLVER.MAX_ITER", 4, "SOLVER.CHECKPOINT_PERIOD", 2)
    with pytest.raises(KeyboardInterrupt):
        Halving(cfg, progress=stop_in_step_3).train()
    with pytest.raises(AerodetError, match=r"Trainer\(cfg, resume=True\)"):
        Halving(cfg)
    trainer = Halving(cfg, resume=True)
    trainer.resume_or_load(resume=True)
    trainer.train()
    assert trainer.storage.history("lr").values() == [(1e-3 / 4, 2), (1e-3 / 8, 3)]


class Sizes(DatasetEvaluator):
    def reset(self):
        self.inputs = []

    def process(self, inputs, outputs):
        self.inputs += inputs
        assert type(outputs[0]["instances"].pred_boxes) is Boxes

    def evaluate(self):
        return {"mine": {"images": len(self.inputs), "loaded": int("image" in self.inputs[0])}}


def test_overriding_build_evaluator_and_build_test_loader(setup):
    class Mine(Trainer):
        @classmethod
        def build_evaluator(cls, cfg, dataset_name):
            return Sizes()

    class Untiled(Mine):
        @classmethod
        def build_test_loader(cls, cfg, dataset_name):
            return build_detection_test_loader(cfg, dataset_name)

    trainer = Mine(cfg := setup("qodetr"))
    trainer.train()
    assert trainer.storage.latest()["mine/images"][0] == 2
    assert Untiled.test(cfg, trainer.model) == {"mine": {"images": 2, "loaded": 1}}


def test_overriding_test(setup):
    class Mine(Trainer):
        @classmethod
        def test(cls, cfg, model, evaluators=None):
            return super().test(cfg, model, evaluators) | {"mine": 7}

    trainer = Mine(setup())
    assert "mine_val" in trainer.train()
    assert trainer.storage.latest()["mine"][0] == 7


@pytest.mark.parametrize("model", ADD_CONFIG)
def test_default_trainer_says_what_to_use(setup, model):
    with pytest.raises(AerodetError, match=r"with SGD.*Use aerodet\.engine\.Trainer"):
        DefaultTrainer(setup(model))


def test_default_trainer_works_with_an_optimizer_of_ones_own(setup, monkeypatch):
    class Mine(DefaultTrainer):
        @classmethod
        def build_optimizer(cls, cfg, model):
            return Trainer.build_optimizer(cfg, model)

    monkeypatch.setattr("detectron2.engine.defaults.setup_logger", lambda: None)
    with pytest.raises(AerodetError, match=r"ignores SOLVER\.EPOCHS"):
        Mine(setup("qodetr", "SOLVER.MAX_ITER", 0))
    trainer = Mine(cfg := setup("qodetr", "INPUT.MIN_SIZE_TRAIN", (96,)))
    trainer.train()
    cfg.MODEL.WEIGHTS, cfg.OUTPUT_DIR = f"{cfg.OUTPUT_DIR}/model_final.pth", f"{cfg.OUTPUT_DIR}2"
    same_weights(Trainer(cfg).model, trainer.model)


def faster_rcnn(folder, add_keys):
    cfg = get_cfg()
    if add_keys:
        add_aerodet_config(cfg)
    cfg.merge_from_file(str(STOCK / "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"))
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ("upright_train",), ("upright_val",)
    cfg.OUTPUT_DIR, cfg.MODEL.DEVICE, cfg.DATALOADER.NUM_WORKERS = str(folder), "cpu", 0
    cfg.SOLVER.MAX_ITER = cfg.SOLVER.IMS_PER_BATCH = 1
    cfg.MODEL.RESNETS.update(DEPTH=18, RES2_OUT_CHANNELS=64, NORM="GN")
    cfg.MODEL.FPN.OUT_CHANNELS = cfg.MODEL.ROI_BOX_HEAD.FC_DIM = 16
    return cfg


@pytest.mark.parametrize("add_keys", [False, True])
def test_a_stock_config_keeps_its_optimizer_boxes_and_colours(scenes, tmp_path, add_keys):
    cfg = faster_rcnn(tmp_path, add_keys)
    with pytest.raises(AerodetError, match=r"R-50\.pkl is a pickle"):
        Trainer(cfg)
    cfg.MODEL.WEIGHTS = ""
    trainer, inputs = Trainer(cfg), []
    trainer.model.register_forward_pre_hook(lambda _, x: inputs.append(x[0][0]))
    trainer.train()
    assert type(trainer.optimizer) is torch.optim.SGD
    assert (trainer.optimizer.defaults["momentum"], trainer.cfg.SOLVER.CLIP_NORM) == (0.9, 0)
    assert type(inputs[0]["instances"].gt_boxes) is Boxes
    assert trainer.model.pixel_mean.flatten().tolist() == pytest.approx([103.53, 116.28, 123.675])
    files = inputs[0]["file_name"], str(scenes / "val/images/scene000.tif")
    for item, file in zip(inputs, files, strict=False):
        means = item["image"].float().mean((1, 2))
        np.testing.assert_allclose(means, cv2.imread(file).mean((0, 1)), atol=0.01)  # as BGR

    same_weights(aerodet.load(tmp_path, "cpu").backend.model, trainer.model)
    add_aerodet_config(again := get_cfg())
    again.merge_from_file(str(tmp_path / "config.yaml"))
    build_model(again).load_state_dict(trainer.model.state_dict())


def test_a_stock_model_is_fine_tuned_from_a_pth_of_other_classes(tmp_path):
    source = build_model(cfg := faster_rcnn(tmp_path / "run", add_keys=False))  # of 80 classes
    DetectionCheckpointer(source, tmp_path).save("coco")
    cfg.MODEL.WEIGHTS = str(tmp_path / "coco.pth")
    tuned = Trainer(cfg).model
    same_weights(tuned.roi_heads.box_head, source.roi_heads.box_head)
    assert tuned.roi_heads.box_predictor.cls_score.out_features == 3 + 1


def test_a_stock_model_on_a_timm_backbone_gets_timms_colours(tmp_path):
    cfg = faster_rcnn(tmp_path, add_keys=False)
    cfg.MODEL.WEIGHTS, cfg.MODEL.BACKBONE.NAME = "", "build_timm_fpn_backbone"
    cfg.MODEL.TIMM = CfgNode({"NAME": "test_resnet", "WEIGHTS": ""})
    trainer = Trainer(cfg)
    assert (trainer.cfg.INPUT.FORMAT, trainer.model.pixel_std[0].round()) == ("RGB", 58)


@pytest.mark.parametrize("algorithm", ["sgd", "adamw"])
def test_the_backbones_learning_rate_applies_to_detectron2s_resnet(tmp_path, algorithm):
    cfg = faster_rcnn(tmp_path, add_keys=True)
    cfg.SOLVER.ALGORITHM, cfg.SOLVER.BACKBONE_LR_FACTOR = algorithm, 0.1
    model = build_model(cfg)
    groups = Trainer.build_optimizer(cfg, model).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert rates[parameter] == pytest.approx(0.002 if "bottom_up" in name else 0.02), name


# Extension points


@pytest.mark.parametrize(("package", "model"), [("igoformer", "IGOFormer"), ("qodetr", "QODETR")])
def test_importing_a_paper_registers_its_model_and_the_benchmarks(package, model):
    script = f"""import {package}
from detectron2.data import DatasetCatalog
from detectron2.modeling import META_ARCH_REGISTRY
assert "{model}" in META_ARCH_REGISTRY and "dota_v1_train" in DatasetCatalog"""
    subprocess.run([sys.executable, "-c", script], check=True)


@META_ARCH_REGISTRY.register()
class OneBox(torch.nn.Module):
    """A third detector, which gives the first label of `upright_val` whatever it is shown."""

    box_type = Boxes

    def __init__(self, cfg):
        super().__init__()
        self.logit = torch.nn.Parameter(torch.tensor([cfg.MODEL.ONE_BOX.LOGIT]))

    def forward(self, batch):
        if self.training:
            return {"loss": -self.logit.sum()}
        label = DatasetCatalog.get("upright_val")[0]["annotations"][0]
        fields = {
            "pred_boxes": Boxes(torch.tensor([label["bbox"]])),
            "scores": self.logit.sigmoid(),
        }
        fields["pred_classes"] = torch.tensor([label["category_id"]])
        return [{"instances": Instances(item["image"].shape[1:], **fields)} for item in batch]


@pytest.fixture
def one_box(tmp_path):
    def add_one_box_config(cfg):
        add_aerodet_config(cfg)
        cfg.MODEL.ONE_BOX = CfgNode({"LOGIT": 0.0})

    model = "META_ARCHITECTURE: OneBox, ORIENTED: False, ONE_BOX: {LOGIT: 2.0}, DEVICE: cpu"
    (tmp_path / "one.yaml").write_text(f"MODEL: {{{model}}}\nSOLVER: {{MAX_ITER: 1}}")
    registry.register_detector("OneBox", add_one_box_config, {"one-box": tmp_path / "one.yaml"})
    yield "one-box"
    del registry.DETECTORS["OneBox"], registry.MODELS["one-box"]


def test_a_third_detector_trains_and_loads_by_its_name(one_box, scenes, tmp_path):
    api.train(scenes, tmp_path / "run", one_box)
    (score,) = aerodet.load(tmp_path / "run").predict(scenes / "val/images/scene000.tif").scores
    assert score == pytest.approx(1 / (1 + np.exp(-2.0001)), abs=1e-6)  # one step of AdamW


def test_detectron2s_coco_evaluator_scores_as_ours(one_box, tmp_path):
    cfg = api.get_config(one_box, ["DATASETS.TEST", "upright_val", "TEST.PROTOCOL", "coco"])
    cfg.OUTPUT_DIR, model = str(tmp_path / "run"), build_model(cfg)
    coco = COCOEvaluator("upright_val", output_dir=str(tmp_path), use_fast_impl=False)
    theirs = Trainer.test(cfg, model, coco)["bbox"]["AP50"]
    assert 0 < theirs == pytest.approx(Trainer.test(cfg, model)["coco"]["AP50"], abs=0.01)


@pytest.mark.parametrize("model", ADD_CONFIG)
def test_a_box_loss_and_a_matching_cost_of_ones_own(setup, tmp_path, monkeypatch, model):
    def constant(value):
        return lambda cfg: lambda boxes, truth: 0 * (boxes - truth).sum(-1) + value

    cfg = setup(model, "MODEL.BOX_LOSS", "one", "MODEL.BOX_COST", "seven", "SOLVER.MAX_ITER", 1)
    with pytest.raises(AerodetError, match="BOX_LOSS: 'one' is not registered"):
        Trainer(cfg)
    with monkeypatch.context() as patch:
        entries = {"one": constant(1), "seven": constant(7)}
        patch.setattr(registry.BOX_DISTANCE_REGISTRY, "_obj_map", entries)
        trainer = Trainer(cfg)
    trainer.train()
    terms = trainer.model.criterion.terms
    weight = terms.loss_weights[1]
    assert trainer.storage.latest()["loss_box"][0] == pytest.approx(2 * weight)  # of two stages
    boxes = torch.ones(1, 5 if model == "igoformer" else 4)
    targets = Targets(boxes, *torch.zeros(2, 1).long(), [1], torch.tensor(1.0))
    costs = terms.costs(Predictions(torch.zeros(1, 1, 1, 3), boxes[None, None]), targets)
    assert costs[1].item() == 7 * weight
    assert aerodet.load(tmp_path / "run").classes == CLASSES  # it predicts without them


def test_the_examples_kld_equals_pytorchs(monkeypatch):
    def gaussian(boxes):
        corners = torch.from_numpy(boxes_to_corners(boxes))
        offsets = corners - corners.mean(1, keepdim=True)
        return torch.distributions.MultivariateNormal(corners.mean(1), offsets.mT @ offsets / 4)

    monkeypatch.setattr(registry.BOX_DISTANCE_REGISTRY, "_obj_map", {})
    a, b = np.random.default_rng(0).uniform([0, 0, 2, 2, -180], [20, 20, 30, 30, 180], (2, 50, 5))
    ours = runpy.run_path(str(EXAMPLE / "kld.py"))["divergence"](torch.tensor(a), torch.tensor(b))
    torch.testing.assert_close(ours, torch.distributions.kl_divergence(gaussian(a), gaussian(b)))
