import numpy as np
import pytest
import torch
from torch import nn

from aerodet.engine import solver
from aerodet.engine.average import build_ema
from aerodet.engine.muon import Muon
from tests.models import tiny_config


def polar(matrix):
    u, _, v = np.linalg.svd(matrix, full_matrices=False)
    return u @ v


@pytest.mark.parametrize(
    ("shape", "blocks"), [((48, 16, 3, 3), 1), ((200, 40), 1), ((256, 600), 2)]
)
def test_muon_moves_a_matrix_along_its_gradients_singular_vectors(shape, blocks):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.zeros(shape))
    weight.grad = 1e-4 * (torch.randn(shape) + 1)  # the mean makes one direction dominate
    Muon([{"params": [weight]}], 0.5, 0).step()
    expected = np.concatenate([polar(part) for part in weight.grad.flatten(1).chunk(blocks)])
    step = -weight.detach().flatten(1).numpy()
    assert np.corrcoef(step.ravel(), expected.ravel())[0, 1] > 0.97
    assert np.sqrt(np.mean(step**2)) == pytest.approx(0.2 * 0.5, rel=0.2)


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_a_skipped_step_of_muon_changes_nothing_on_a_cpu_or_gpu(device):
    results = []
    for gradients in [1.0, 2.0], [1.0, torch.nan, 2.0]:
        torch.manual_seed(0)
        layer = nn.Conv2d(32, 32, 3).to(device, memory_format=torch.channels_last)
        optimizer = Muon([{"params": list(layer.parameters())}], 0.1, 0.5)
        for factor in gradients:
            for parameter in layer.parameters():
                parameter.grad = (factor * parameter.detach()).sin()
            optimizer.found_inf = layer.bias.grad.isnan().any().float()
            optimizer.step()
        results.append(layer.state_dict())
    torch.testing.assert_close(*results)


def test_muon_leaves_vectors_and_narrow_matrices_to_adamw():
    results = []
    for build in (
        (lambda p: Muon([{"params": p}], 0.1, 0.5)),
        (lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.5)),
    ):
        torch.manual_seed(0)
        layer = nn.Linear(64, 5)
        optimizer = build(list(layer.parameters()))
        for _ in range(3):
            layer(torch.randn(7, 64)).square().sum().backward()
            optimizer.step()
        results.append(layer.state_dict())
    torch.testing.assert_close(*results)


def test_relative_steps_follow_the_weights_size_and_a_zero_gradient_moves_nothing():
    small, large, idle = (nn.Parameter(torch.full((32, 32), size)) for size in (0.02, 0.2, 0.2))
    small.grad, large.grad, idle.grad = torch.eye(32), torch.eye(32), torch.zeros(32, 32)
    Muon([{"params": [small, large, idle], "relative": True}], 0.01, 0).step()
    torch.testing.assert_close(large - 0.2, 10 * (small - 0.02))
    assert large[0, 0] < 0.2
    assert (idle == 0.2).all()


def test_the_average_by_hand():
    model = nn.Linear(1, 1, bias=False)
    average = build_ema(model, fraction=0.5)
    for value in 3.0, 6.0, 9.0:
        nn.init.constant_(model.weight, value)
        average.update_parameters(model)
    # 3, then 2/3 of the way to 6, then 1/2 of the way to 9.
    assert average.module.weight.item() == pytest.approx(7)
    assert model.weight.item() == 9


def test_the_learning_rate_warms_up_and_drops():
    cfg = tiny_config("igoformer", SOLVER__MAX_ITER=40, SOLVER__WARMUP_FACTOR=0.2)
    cfg.SOLVER.DECAY_AT = (0.5,)
    solver.size_schedule(cfg, tiles=1)
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 1.0)
    scheduler, rates = solver.build_scheduler(cfg, optimizer), []
    for _ in range(40):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx([0.2, 0.4, 0.6, 0.8] + [1] * 16 + [0.1] * 20)
