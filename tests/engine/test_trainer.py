import json
import signal
import subprocess
import sys

import pytest
import torch
from detectron2.engine import hooks

from aerodet import api
from aerodet.config import flatten
from aerodet.engine.model_file import ModelFile, save_model
from aerodet.engine.trainer import Trainer
from aerodet.errors import AerodetError
from aerodet.evaluation.report import Report
from aerodet.formats import dota
from aerodet.geometry import Objects
from aerodet.planning.measurements import Measurements
from aerodet.planning.plan import default_model
from tests import miniatures
from tests.models import tiny_config, tiny_model, tiny_settings


@pytest.fixture
def config(scenes, tmp_path):
    def build(name="igoformer-small", out="run", **more):
        usual = {
            "SOLVER__MAX_ITER": 2,
            "SOLVER__IMS_PER_BATCH": 2,
            "OUTPUT_DIR": str(tmp_path / out),
        }
        cfg = tiny_config(name, **usual | more)
        api.use_folder(cfg, scenes)
        return cfg

    return build


def weights(folder):
    return ModelFile.open(folder).tensors("model")


def test_ctrl_c_finishes_the_step_and_saves(config, tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    trainer = Trainer(config(SOLVER__MAX_ITER=9))
    trainer.progress = lambda _, done, __: done == 3 and signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert ModelFile.open(tmp_path / "run/checkpoint.safetensors").training["steps"] == 3
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def stop_after(trainer, steps):
    def stop(trainer):
        if trainer.iter == steps:
            raise KeyboardInterrupt

    trainer.register_hooks([hooks.CallbackHook(before_step=stop)])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()


def test_epochs_size_the_schedule_and_the_warm_up(config):
    solver = Trainer(config("igoformer", SOLVER__MAX_ITER=0, SOLVER__EPOCHS=36)).cfg.SOLVER
    assert (solver.MAX_ITER, solver.STEPS, solver.WARMUP_ITERS) == (72, (48, 66), 7)


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [("igoformer-small", "muon"), ("qodetr-small", "muon"), ("qodetr", "sgd")],
)
def test_a_resumed_run_ends_exactly_as_an_unbroken_one(config, tmp_path, name, algorithm):
    plan = {"SOLVER__MAX_ITER": 10, "SOLVER__STEPS": [7], "SOLVER__CHECKPOINT_PERIOD": 5}
    plan |= {"SOLVER__BASE_LR": 1e-4, "MODEL__TIMM__FREEZE_NORMS": False}
    plan |= {"SOLVER__AVERAGE_OVER": 0.5, "SOLVER__ALGORITHM": algorithm}
    Trainer(config(name, "whole", **plan)).train()
    stop_after(Trainer(config(name, **plan)), 6)

    with pytest.raises(AerodetError, match="unfinished run"):
        Trainer(config(name, **plan))
    with pytest.raises(AerodetError, match=r"BASE_LR was 0\.0001 and is now 0\.5"):
        Trainer(config(name, **plan | {"SOLVER__BASE_LR": 0.5}), resume=True)
    with pytest.raises(AerodetError, match=r"GAMMA was 0\.1 and is now 0\.5"):
        Trainer(config(name, **plan, SOLVER__GAMMA=0.5), resume=True)
    resumed = Trainer(config(name, **plan), resume=True)
    resumed.train()
    rates = {step: rate for rate, step in resumed.storage.history("lr").values()}
    assert rates == pytest.approx({5: 1e-4, 6: 1e-4, 7: 1e-5, 8: 1e-5, 9: 1e-5})
    torch.testing.assert_close(
        weights(tmp_path / "run"), weights(tmp_path / "whole"), atol=0, rtol=0
    )


def test_a_runs_own_config_repeats_it(config, tmp_path):
    crop = {
        "INPUT__CROP__ENABLED": True,
        "INPUT__CROP__TYPE": "absolute",
        "INPUT__CROP__SIZE": "64,64",
    }
    Trainer(config(**crop)).train()
    Trainer(
        api.get_config(tmp_path / "run/config.yaml", ["OUTPUT_DIR", str(tmp_path / "again")])
    ).train()
    torch.testing.assert_close(
        weights(tmp_path / "again"), weights(tmp_path / "run"), atol=0, rtol=0
    )


def test_a_finished_run_is_replaced_only_when_asked(config, tmp_path):
    Trainer(config()).train()
    for resume in False, True:
        with pytest.raises(AerodetError, match="finished run"):
            Trainer(config(), resume=resume)
    Trainer(config(SOLVER__MAX_ITER=1), overwrite=True).train()
    logged = (tmp_path / "run" / "metrics.json").read_text().splitlines()
    assert max(json.loads(line)["iteration"] for line in logged) == 1


class WithSGD(Trainer):
    @classmethod
    def build_optimizer(cls, cfg, model):
        return torch.optim.SGD(model.parameters(), 0.1)


@pytest.mark.parametrize("kind", [Trainer, WithSGD])
def test_a_loss_that_is_not_finite_changes_and_saves_nothing(config, tmp_path, kind):
    trainer = kind(config(SOLVER__MAX_ITER=8))
    trainer.model.register_forward_hook(
        lambda *call: {k: v * torch.nan for k, v in call[2].items()}
    )
    before = {key: value.clone() for key, value in trainer.model.state_dict().items()}
    with pytest.raises(AerodetError, match=r"diverged.*BASE_LR"):
        trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), before, atol=0, rtol=0)
    assert not list((tmp_path / "run").glob("*.safetensors"))


def first_gradients(cfg):
    trainer = Trainer(cfg)
    trainer.train()
    return {key: p.grad for key, p in trainer.model.named_parameters() if p.requires_grad}


def test_gradients_are_clipped_by_their_joint_norm(config):
    gradients = first_gradients(config(SOLVER__MAX_ITER=1, SOLVER__CLIP_NORM=0.5)).values()
    assert torch.cat([g.flatten() for g in gradients]).norm() == pytest.approx(0.5, rel=1e-3)


WITHOUT_NOISE = {
    "SOLVER__MAX_ITER": 1,
    "SOLVER__IMS_PER_BATCH": 4,
    "SOLVER__CLIP_NORM": 0,
    "TILES__SIZE": 64,
    "TILES__OVERLAP": 0,
    "MODEL__IGOFORMER__NOISY_QUERIES": 0,
    "MODEL__QODETR__GROUP_DENOISING": False,
}


@pytest.mark.parametrize("name", ["igoformer-small", "qodetr"])
def test_passes_add_up_to_the_whole_batch_with_denoising_on(config, name):
    noisy = {"MODEL__IGOFORMER__NOISY_QUERIES": 10, "MODEL__QODETR__GROUP_DENOISING": True}
    whole, parts = (
        first_gradients(config(name, str(size), SOLVER__IMS_PER_PASS=size, **WITHOUT_NOISE | noisy))
        for size in (0, 3)
    )
    torch.testing.assert_close(parts, whole, atol=1e-4, rtol=1e-3)


def test_two_processes_step_and_score_as_one(config, few_tiles, overfitted, tmp_path, pytestconfig):
    plan = WITHOUT_NOISE | {"MODEL__WEIGHTS": str(overfitted("igoformer-small"))}
    plan |= {"TILES__SIZE": 96, "SOLVER__BASE_LR": 1e-6}
    api.use_folder(cfg := config(out="one", **plan), few_tiles)
    (report,) = Trainer(cfg).train().values()
    assert report.mean("ap") > 0.9
    script = pytestconfig.rootpath / "tools" / "train_net.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    flags = ["--local-addr=127.0.0.1", script, "--config-file=igoformer-small"]
    flags += ["--data", few_tiles]
    settings = tiny_settings(OUTPUT_DIR=tmp_path / "two", **plan)
    done = subprocess.run([*map(str, launcher + flags + settings)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    one, two = (
        json.loads((tmp_path / run / "metrics.json").read_text().splitlines()[0])
        for run in ("one", "two")
    )
    for name in "total_loss", "gradient_norm":
        assert two[name] == pytest.approx(one[name], rel=1e-4)
    (score,) = (tmp_path / "two").glob("inference/*/score.json")
    assert json.loads(score.read_text())["per_class"] == pytest.approx(
        report.to_json()["per_class"]
    )


@pytest.mark.parametrize("name", ["igoformer-small", "qodetr-small"])
def test_fine_tuning_on_other_classes_resets_only_the_class_layers(config, tmp_path, caplog, name):
    source, path = (
        tiny_model(name, shaken=True, MODEL__NUM_CLASSES=15),
        tmp_path / "old.safetensors",
    )
    save_model(path, source, tiny_config(name), [f"class {n}" for n in range(15)])
    with caplog.at_level("INFO", "aerodet"):
        trainer = Trainer(config(name, MODEL__WEIGHTS=str(path)))
    for key, value in trainer.model.state_dict().items():
        layer = key.rpartition(".")[0]
        fresh = layer.endswith(("classifier", "denoising.embedding"))
        assert torch.equal(value, source.state_dict()[key]) != fresh, key
        assert not fresh or layer in caplog.text
    assert (trainer.start_iter, len(trainer.optimizer.state)) == (0, 0)


@pytest.mark.parametrize("name", ["igoformer-small", "qodetr/small_baseline.yaml"])
def test_fine_tuning_keeps_the_classes_that_the_model_knows(config, tmp_path, name):
    source, path = tiny_model(name, shaken=True), tmp_path / "old.safetensors"
    save_model(path, source, tiny_config(name), ["Wagon", "plane", "boat"])
    tuned = Trainer(config(name, MODEL__WEIGHTS=str(path))).model.state_dict()
    for key, old in source.state_dict().items():
        if ".classifier." in key and len(old) == 3:  # now boat, truck, wagon
            assert torch.equal(tuned[key][[0, 2]], old[[2, 0]])
            assert not torch.equal(tuned[key][1], old[1])
        else:
            assert torch.equal(tuned[key], old)


def test_the_model_file_holds_nothing_of_this_machine(config, tmp_path):
    Trainer(config()).train()
    file = ModelFile.open(tmp_path / "run")
    assert file.classes == ["boat", "truck", "wagon"]
    assert str(tmp_path.parent) not in json.dumps(file.config)
    assert not {"MODEL.DEVICE", "MODEL.FAST_PATH", "MODEL.PRECISION"} & file.config.keys()
    assert file.config.keys() <= dict(flatten(config())).keys()


def test_running_out_of_memory_says_what_to_change(config):
    trainer = Trainer(config())
    trainer.model.register_forward_hook(lambda *_: torch.empty(1 << 50))
    with pytest.raises(AerodetError, match=r"Out of memory. Even one tile"):
        trainer.train()
    with pytest.raises(AerodetError, match=r"Out of memory. Even one tile"):
        trainer.model.eval()
        Trainer.test(trainer.cfg, trainer.model)


def test_an_infinite_loss_with_a_finite_gradient_changes_nothing(config):
    trainer = Trainer(config())
    trainer.model.register_forward_hook(lambda *call: call[2] | {"far": torch.tensor(torch.inf)})
    with pytest.raises(AerodetError, match="diverged"):
        trainer.train()
    assert not trainer.optimizer.state


def test_fp16_scales_the_loss_and_not_the_gradient(config):
    half, full = (
        first_gradients(config(out=kind, MODEL__PRECISION=kind, **WITHOUT_NOISE))
        for kind in ("fp16", "fp32")
    )
    key = "proposal_network.classifier.weight"
    assert (half[key] - full[key]).norm() < 0.02 * full[key].norm()


def test_the_best_model_is_that_of_the_best_score(config, tmp_path, monkeypatch):
    trainer, scores = Trainer(config(SOLVER__MAX_ITER=4, TEST__EVAL_PERIOD=1)), [0.1, 0.4, 0.2, 0.3]
    monkeypatch.setattr(Report, "mean", lambda *_: scores[min(trainer.iter, 3)])
    trainer.train()
    best = ModelFile.open(tmp_path / "run/model_best.safetensors")
    assert best.training == {"steps": 2, "score": 0.4}
    assert not (tmp_path / "run/checkpoint.safetensors").exists()


@pytest.mark.parametrize(("degrees", "name"), [(0, "qodetr-small"), (30, "igoformer-small")])
def test_the_labels_choose_the_default_model(tmp_path, caplog, degrees, name):
    miniatures.write_image(tmp_path / "data/images/a.png")
    labels = Objects.from_boxes([[50, 50, 40, 20, degrees]], "ship")
    dota.write_labels(tmp_path / "data/labelTxt/a.txt", labels)
    with caplog.at_level("INFO", "aerodet"):
        api.train(tmp_path / "data", tmp_path / "run", overrides=tiny_settings(SOLVER__MAX_ITER=1))
    assert f"the model is {name}" in caplog.text
    assert ModelFile.open(tmp_path / "run").config["RECIPE"] == name
    measured = Measurements.of(dota.read_split(tmp_path / "data"))
    assert default_model(measured, "cuda") == name.replace("small", "plus")


@pytest.mark.parametrize("name", [None, "igoformer-small"])
def test_a_run_of_an_earlier_recipe_resumes_under_that(config, scenes, tmp_path, name):
    plan = {"SOLVER__MAX_ITER": 4, "SOLVER__IMS_PER_BATCH": 2, "SOLVER__CHECKPOINT_PERIOD": 2}
    then = {"SOLVER__ALGORITHM": "adamw", "INPUT__MOSAIC": 0, "SOLVER__BASE_LR": 2e-4}
    Trainer(config(out="whole", **plan | then)).train()
    stop_after(Trainer(config(**plan | then)), 3)

    options = {"resume": True, "overrides": tiny_settings(**plan)}
    with pytest.raises(AerodetError, match="cannot be resumed"):
        api.train(scenes, tmp_path / "run", "igoformer-plus", **options)
    api.train(scenes, tmp_path / "run", name, **options)
    torch.testing.assert_close(
        weights(tmp_path / "run"), weights(tmp_path / "whole"), atol=0, rtol=0
    )


def test_the_model_file_holds_the_ema_of_the_weights(config, tmp_path):
    trainer, steps = Trainer(config(SOLVER__AVERAGE_OVER=1.0)), []
    key = "proposal_network.classifier.weight"
    record = hooks.CallbackHook(
        after_step=lambda t: steps.append(t.model.state_dict()[key].clone())
    )
    trainer.register_hooks([record])
    trainer.train()
    assert not torch.allclose(*steps, atol=1e-5)
    torch.testing.assert_close(weights(tmp_path / "run")[key], sum(steps) / 2, atol=1e-7, rtol=0)
