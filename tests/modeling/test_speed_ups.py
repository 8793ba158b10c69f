"""What makes the models fast must leave their results as they are."""

import copy

import pytest
import torch
import torch.nn.functional as F
from detectron2.utils.events import EventStorage
from torch._dynamo.backends.debugging import aot_eager
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from aerodet.compiling import compiled, region
from aerodet.engine import devices
from aerodet.modeling.layers import LayerNorm
from aerodet.modeling.precision import number_type
from aerodet.ops import accelerator
from aerodet.ops.gather import SharedTable
from tests.models import sample, tiny_config, tiny_model

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def losses_and_gradients(model, batch, backend):
    torch.manual_seed(0)
    model.zero_grad()
    with EventStorage(), compiled(backend):
        losses = model(batch)
    sum(losses.values()).backward()
    return losses, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("name", ["igoformer-small", "qodetr-small"])
def test_regions_compile_whole_and_only_once_for_all_stages(name, caplog):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return aot_eager(graph, inputs)

    torch.compiler.reset()
    counters.clear()
    model = tiny_model(name, shaken=True, MODEL__IGOFORMER__NUM_STAGES=3)
    batch = [sample(model, 3), sample(model, 2, seed=1)]
    torch.testing.assert_close(
        *(losses_and_gradients(model, batch, kind) for kind in (backend, None)),
        atol=1e-4,
        rtol=1e-3,
    )
    assert "uncompiled" not in caplog.text
    assert not counters["graph_break"]
    assert not any("scatter" in graph.code or "] = " in graph.code for graph in graphs)
    assert sum("scaled_dot_product_attention" in graph.code for graph in graphs) == 1
    assert any("aerodet.gather" in graph.code for graph in graphs) == name.startswith("qodetr")


@needs_gpu
@pytest.mark.parametrize("name", ["igoformer-small", "qodetr-small"])
def test_inductor_gives_the_same_losses_and_gradients_on_a_gpu(name, caplog):
    torch.compiler.reset()
    model = tiny_model(name, shaken=True, MODEL__DEVICE="cuda")
    batch = [sample(model, 3), sample(model, 2, seed=1)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        results = [losses_and_gradients(model, batch, kind) for kind in ("inductor", None)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-2)
    assert "uncompiled" not in caplog.text


def test_a_region_that_fails_to_compile_runs_as_written(caplog):
    def broken(*_):
        raise OSError("no compiler")

    double = region(lambda x: 2 * x)
    with compiled(broken):
        assert [double(torch.ones(())).item() for _ in range(2)] == [2, 2]
    assert caplog.text.count("runs uncompiled") == 1


@pytest.mark.parametrize(
    ("settings", "tiles", "triton", "compiles"),
    [
        ({}, 50_000, True, True),
        ({}, 2_000, True, False),
        ({}, 50_000, False, False),
        ({"MODEL__FAST_PATH": False}, 50_000, True, False),
        ({"MODEL__COMPILE": "never"}, 50_000, True, False),
        ({"MODEL__COMPILE": "always"}, 1, False, True),
    ],
)
def test_only_long_jobs_compile(monkeypatch, settings, tiles, triton, compiles):
    monkeypatch.setattr(devices, "runs_triton", lambda _: triton)
    assert bool(devices.compiler_for(tiny_config("igoformer", **settings), tiles)) == compiles


@pytest.mark.parametrize(
    ("name", "major", "dtype"),
    [
        ("Tesla P100-PCIE-16GB", 6, "float32"),
        ("Tesla T4", 7, "float16"),
        ("NVIDIA GeForce RTX 2060", 7, "float16"),
        ("NVIDIA GeForce GTX 1660 SUPER", 7, "float32"),
        ("Quadro T1000", 7, "float32"),
        ("NVIDIA T550 Laptop GPU", 7, "float32"),
        ("NVIDIA H100 80GB HBM3", 9, "bfloat16"),
    ],
)
def test_each_card_gets_its_fastest_sound_type(monkeypatch, name, major, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    assert number_type(torch.device("cuda")) == getattr(torch, dtype)


def test_a_model_that_overflows_fp16_goes_on_in_fp32(caplog):
    half, full = (
        tiny_model("igoformer", shaken=True, MODEL__PRECISION=kind, MODEL__PIXEL_STD=[1e-4] * 3)
        for kind in ("fp16", "fp32")
    )
    with torch.no_grad():
        found, expected = (m.eval()([sample(m, 0)])[0]["instances"].scores for m in (half, full))
    torch.testing.assert_close(found, expected)
    assert "overflow fp16" in caplog.text


class NoHost(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        assert not any(tensor.is_cpu and tensor.ndim for tensor in tensors), function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["igoformer-small", "qodetr", "qodetr/small_baseline.yaml"])
def test_inference_can_be_recorded_as_a_graph(name, monkeypatch):
    """On the meta device, which has no values, waiting for a result is an error."""
    model = tiny_model(name).eval().to("meta")
    monkeypatch.setattr(model, "autocast", torch.no_grad)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    inputs = torch.empty(2, 3, 64, 96, device="meta"), torch.empty(2, 2, device="meta")
    model.all_stages(*inputs)
    with NoHost():
        assert model.all_stages(*inputs).logits.shape == (2, 2, 20, 3)


@needs_gpu
@pytest.mark.parametrize("backend", [None, "inductor"])
@pytest.mark.parametrize("name", ["igoformer", "qodetr"])
def test_gpu_graphs_follow_new_images_and_new_weights(name, backend):
    model = tiny_model(name, shaken=True, MODEL__DEVICE="cuda").eval()
    with torch.no_grad(), compiled(backend):
        for seed in range(12):
            if seed == 6:
                model.load_state_dict(tiny_model(name).state_dict())
            batch = [sample(model, 0, seed=seed)]
            found, expected = (m(batch)[0]["instances"] for m in (model, copy.deepcopy(model)))
            torch.testing.assert_close(found.scores, expected.scores, atol=1e-3, rtol=0)
    assert model.replay._graphs


def test_no_cast_of_a_weight_outlives_a_prediction_inside_the_callers_autocast():
    model = tiny_model("igoformer", shaken=True, MODEL__PRECISION="bf16").eval()
    other, batch = tiny_model("igoformer", MODEL__PRECISION="bf16").eval(), [sample(model, 0)]
    with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
        model(batch)
        model.load_state_dict(other.state_dict())
        found, expected = (m(batch)[0]["instances"] for m in (model, other))
    torch.testing.assert_close(found.scores, expected.scores)


def test_folded_weights_follow_every_change():
    model, other = (tiny_model("igoformer", shaken=kind).eval().backbone for kind in (False, True))
    images = torch.randn(1, 3, 32, 32)

    def check():
        with torch.no_grad():
            kept = model(images)
        torch.testing.assert_close(kept, model(images))

    check()
    model.load_state_dict(other.state_dict())
    check()
    model.bottom_up.net.bn1.running_mean.add_(1)
    check()
    model.train()(images)["p2"].sum().backward()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
    model.eval()
    check()


def test_gathers_from_a_shared_table_add_up_their_gradients():
    torch.manual_seed(0)
    table = torch.randn(30, 40, requires_grad=True)
    reads = [(torch.randint(30, (9, taps)), torch.randn(9, taps)) for taps in (16, 3, 1)]
    shared = SharedTable(table * 1)
    found = sum(shared.gather(*read).square().sum() for read in reads)
    expected = sum((table[i] * w[..., None]).sum(1).square().sum() for i, w in reads)
    for _ in range(2):
        gradients = (torch.autograd.grad(y, table, retain_graph=True) for y in (found, expected))
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_norms_gradients_in_bf16_count_every_row():
    torch.manual_seed(0)
    norm, rows = LayerNorm(8), torch.randn(50_000, 8) + torch.arange(8)
    norm(rows.bfloat16()).sum().backward()
    expected = F.layer_norm(rows, (8,)).sum(0)
    torch.testing.assert_close(norm.weight.grad, expected, rtol=0.02, atol=0)
    torch.testing.assert_close(norm.bias.grad, torch.full((8,), 50_000.0), rtol=0.02, atol=0)


def test_condas_triton_is_shown_its_tools_and_pypis_is_left_alone(tmp_path, monkeypatch):
    for name in "bin/ptxas", "bin/gcc", "conda-meta/tritonclient-2.0-0.json":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.setattr("os.environ", environment := {"PATH": "", "TRITON_PTXAS_PATH": "mine"})
    before = dict(environment)
    accelerator.locate_conda_tools(tmp_path)
    assert environment == before
    (tmp_path / "conda-meta/triton-3.6.0-cuda129_1.json").touch()
    accelerator.locate_conda_tools(tmp_path)
    tools = {"TRITON_PTXAS_BLACKWELL_PATH": "ptxas", "CC": "gcc"}
    assert environment == before | {key: str(tmp_path / "bin" / n) for key, n in tools.items()}


def test_a_card_under_capability_8_does_without_triton_and_without_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert not accelerator._runs_triton.__wrapped__(torch.device("cuda"))
    assert not caplog.text
