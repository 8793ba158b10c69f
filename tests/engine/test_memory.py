"""Training and predicting on a device that has too little memory for a whole batch."""

import gc

import numpy as np
import pytest
import torch

from aerodet.engine import memory
from aerodet.engine.memory import Passes
from aerodet.engine.stepping import Stepper
from aerodet.engine.torch_backend import build_predictor
from igoformer.interaction import CrossAttention
from tests.models import sample, tiny_config, tiny_model

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def step_gradients(name, model, batch, **settings):
    """Take a step that moves no weight. Return its gradients, and the tiles per pass."""
    cfg = tiny_config(name, SOLVER__CLIP_NORM=0, SOLVER__IMS_PER_PASS=0, **settings)
    stepper = Stepper(cfg, model, torch.optim.SGD(model.parameters(), lr=0))
    stepper._fitted = True
    torch.manual_seed(0)
    stepper.step(batch)
    gradients = [weight.grad.cpu() for weight in model.parameters() if weight.grad is not None]
    return gradients, stepper.passes.size(len(batch))


@pytest.mark.parametrize("name", ["igoformer-small", "qodetr-small"])
def test_a_step_that_runs_out_halfway_back_is_repeated_with_the_same_gradient(name, events, caplog):
    model = tiny_model(name, shaken=True)
    batch = [sample(model, count, seed=count) for count in (3, 0, 1)]
    whole, _ = step_gradients(name, model, batch)

    def run_out_after_the_decoder(_, inputs, maps):
        if len(inputs[0]) > 1:
            list(maps.values())[-1].register_hook(lambda _: torch.empty(1 << 50))

    model.backbone.register_forward_hook(run_out_after_the_decoder)
    parts, size = step_gradients(name, model, batch)
    assert size == 1
    assert "from 3 to 2" in caplog.text and "from 2 to 1" in caplog.text
    torch.testing.assert_close(parts, whole, atol=1e-4, rtol=1e-3)


def detections(model, tiles, **settings):
    backend = build_predictor(tiny_config("igoformer", **settings), model, "abc").backend
    return [np.sort(found.scores) for found in backend.start(tiles)()], backend._passes.limit


def test_prediction_goes_on_in_smaller_passes():
    model = tiny_model("igoformer", shaken=True).eval()
    tiles = [sample(model, 0, seed=seed)["image"] for seed in range(5)]
    whole, _ = detections(model, tiles)

    def run_out(_, inputs):
        if len(inputs[0]) > 2:
            raise RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED")

    model.register_forward_pre_hook(run_out)
    parts, limit = detections(model, tiles)
    assert limit == 2
    np.testing.assert_allclose(parts, whole, atol=1e-5)


def test_other_errors_are_not_retried():
    with pytest.raises(RuntimeError, match="shape"):
        (passes := Passes(torch.nn.Identity())).run(lambda size: torch.ones(3).view(size), 8)
    assert passes.limit == 0


@pytest.mark.parametrize(("limit", "size"), [(0, 8), (20, 8), (7, 4), (3, 3), (1, 1)])
def test_passes_are_even(limit, size):
    assert Passes(torch.nn.Identity(), limit).size(8) == size


@pytest.fixture
def cap_memory():
    """Leave this process so many more bytes of the GPU."""

    def cap(room):
        gc.collect()
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + room
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield cap
    torch.cuda.set_per_process_memory_fraction(1.0)


def with_peak(work):
    """Return the result of `work`, and the most bytes that it added, once it has warmed up."""
    work()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return work(), torch.cuda.max_memory_allocated() - before


ON_GPU = {"MODEL__DEVICE": "cuda", "MODEL__COMPILE": "never"}


@needs_gpu
@pytest.mark.parametrize("name", ["igoformer-small", "qodetr-small"])
def test_a_full_gpu_finds_the_same_gradient(name, cap_memory, events):
    model = tiny_model(name, shaken=True, **ON_GPU)
    batch = [sample(model, 3, (768, 768), seed) for seed in range(8)]
    (whole, _), peak = with_peak(lambda: step_gradients(name, model, batch, **ON_GPU))
    cap_memory(0.6 * peak)
    parts, size = step_gradients(name, model, batch, **ON_GPU)
    assert size < 8
    whole, parts = (torch.cat([part.flatten() for part in found]) for found in (whole, parts))
    assert (parts - whole).norm() < 0.02 * whole.norm()


@needs_gpu
def test_a_full_gpu_finds_the_same_detections(cap_memory):
    model = tiny_model("igoformer", shaken=True, **ON_GPU).eval()
    tiles = [sample(model, 0, (1024, 1024), seed)["image"] for seed in range(8)]
    (whole, _), peak = with_peak(lambda: detections(model, tiles, **ON_GPU))
    cap_memory(0.6 * peak)
    parts, limit = detections(model, tiles, **ON_GPU)
    assert 0 < limit < 8
    np.testing.assert_allclose(parts, whole, atol=1e-3)


@needs_gpu
def test_passes_are_sized_to_a_gpus_free_memory(cap_memory):
    model, mebibyte = torch.nn.Linear(1, 1).cuda(), 1 << 20
    cap_memory(0)
    cap_memory(500 * mebibyte - memory.free_memory(model.weight.device))
    (passes := Passes(model)).fit_training(
        lambda tiles: torch.empty(tiles * 100 * mebibyte, dtype=torch.uint8, device="cuda"), 8
    )
    assert passes.size(8) == 3


@needs_gpu
def test_interactions_that_a_gpu_computes_twice_keep_little_and_give_the_same_gradient():
    layer = CrossAttention(64, 4, 7, ["MDI", "IGA"], fuse=True).cuda()
    queries = torch.randn(2, 100, 64, device="cuda")
    rois = torch.randn(2, 100, 49, 64, device="cuda", requires_grad=True)
    kept, gradients = [], []
    for layer.recompute in True, True, False:  # the first also makes cuBLAS's workspace
        before, refined = torch.cuda.memory_allocated(), layer(queries, rois)
        kept.append(torch.cuda.memory_allocated() - before)
        gradients.append(torch.autograd.grad((refined * queries).sum(), rois))
    assert kept[1] < kept[2] / 3
    torch.testing.assert_close(gradients[1], gradients[2])
