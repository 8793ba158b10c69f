"""CUDA graphs in training: real ones on a GPU, and recorded lists of operators on a CPU."""

import copy
import gc
from contextlib import contextmanager, nullcontext

import pytest
import torch
from detectron2.utils.events import EventStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from aerodet.modeling.replay import Replay
from aerodet.modeling.structures import Step
from aerodet.modeling.training_replay import TrainingReplay
from aerodet.ops import gather_torch
from aerodet.ops.accelerator import runs_triton
from tests.models import sample, tiny_model

MODELS = "igoformer", "igoformer-small", "qodetr", "qodetr-small"


class ListedGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats operators on the same memory, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if not function.is_view:
            self.calls.append((function, args, kwargs or {}, tree_leaves(out)))
        return out

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, outputs in self.calls:
            for own, new in zip(outputs, tree_leaves(function(*args, **kwargs)), strict=True):
                if torch.is_tensor(own) and own.data_ptr() != new.data_ptr():
                    own.data.copy_(new)


def check_accumulated_gradients(model, plain):
    plain.training_replay = None
    for seed in range(4):
        counts = [1 + seed, 3, 0, 7 - seed]
        batch = [sample(model, count, seed=4 * seed + n) for n, count in enumerate(counts)]
        for own in model, plain:
            own.zero_grad()
            for first in 0, 2:
                step = Step(counts, first, seed, sum(counts))
                part = [item | {"step": step} for item in batch[first:][:2]]
                with EventStorage(1):
                    sum(own(part).values()).backward()
        for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
            if expected.grad is not None:
                assert (found.grad - expected.grad).norm() <= 0.02 * expected.grad.norm() + 1e-4
                expected.data.copy_(found.data.add_(expected.grad.sign(), alpha=1e-4))
    assert model.training_replay._graphs


@pytest.fixture
def listed_graphs(monkeypatch):
    @contextmanager
    def capture(self, graph, device):
        with graph:
            yield

    def add_table_gradient(total, grad, index, weight):
        """The CPU's own has shapes that depend on the values."""
        total.index_add_(0, index.flatten(), (weight[..., None] * grad[:, None]).flatten(0, 1))

    monkeypatch.setattr(gather_torch, "add_table_gradient", add_table_gradient)
    monkeypatch.setattr(Replay, "_capture", capture)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", ListedGraph)
    monkeypatch.setattr(torch.cuda, "device_of", nullcontext)
    monkeypatch.setattr(TrainingReplay, "_has_memory", lambda _: True)


@pytest.mark.parametrize("name", ["igoformer", "qodetr-small"])
def test_replayed_passes_add_up_to_the_plain_gradient(name, listed_graphs):
    model = tiny_model(name, shaken=True, MODEL__PRECISION="fp32")
    plain = copy.deepcopy(model)
    model.replays = lambda _: True
    check_accumulated_gradients(model, plain)


def test_a_graph_with_a_wrong_gradient_is_not_used(listed_graphs, caplog):
    class Counting(torch.nn.Linear):
        calls = 0

        def outputs(self, x):
            self.calls += 1
            y = self(x)
            y.register_hook(lambda grad, factor=self.calls: factor * grad)
            return [y]

    layer, replay = Counting(2, 1), TrainingReplay()
    for _ in range(6):
        layer.zero_grad()
        replay(layer.outputs, [torch.ones(2)], None)[0].backward()
    assert layer.bias.grad == layer.calls
    assert "its gradient differs" in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", MODELS)
def test_on_a_gpu(name):
    if not runs_triton(torch.device("cuda")):
        pytest.skip("needs Triton")
    model = tiny_model(name, shaken=True, MODEL__DEVICE="cuda", MODEL__PRECISION="fp32")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_accumulated_gradients(model, copy.deepcopy(model))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_failed_capture_leaves_the_gpu_usable(caplog):
    def synchronising(x):
        return [x * x.sum().item()]

    replay, ones = Replay(), torch.ones(2, device="cuda")
    for _ in range(6):
        assert replay(synchronising, [ones], None)[0].tolist() == [2, 2]
    assert "No CUDA graph" in caplog.text and "previous error" not in caplog.text
    assert gc.isenabled() and torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(2, device="cuda").max() < 1
    torch.empty(1 << 26, device="cuda")
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved
