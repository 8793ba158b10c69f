"""PyTorch's private parts still do what aerodet needs. test_speed_ups.py covers the compiler's."""

import re
from pathlib import Path

import pytest
import torch

from aerodet import torch_private

ROOT = Path(torch_private.__file__).parents[1]


def test_no_other_module_uses_them():
    private = re.compile(r"\btorch(\.\w+)*(\.| import )_[a-zA-Z]|\._version\b")
    files = (f for name in ("aerodet", "igoformer", "qodetr") for f in (ROOT / name).rglob("*.py"))
    assert [f.name for f in files if private.search(f.read_text("utf-8"))] == ["torch_private.py"]


def test_list_operations_by_hand():
    values, ends = [torch.tensor(2.0), torch.tensor(4.0)], [torch.tensor(10.0)] * 2
    assert torch_private.foreach_lerp(values, ends, 0.5) == (6, 7)
    assert torch_private.foreach_mul(values, 3) == (6, 12)
    torch_private.foreach_lerp_(values, ends, 0.5)
    torch_private.foreach_mul_(values, 2)
    torch_private.foreach_sub_(values, ends, alpha=0.5)
    assert values == [7, 9]


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_bf16_support_is_what_linux_reports():
    assert torch_private.cpu_has_bf16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


def test_the_version_counts_writes():
    before = torch_private.version(tensor := torch.zeros(1))
    tensor.detach().add_(1)
    assert torch_private.version(tensor) == before + 1
    with torch.inference_mode():
        assert torch_private.version(torch.zeros(1)) == 0


@pytest.mark.parametrize(("skip", "result"), [(True, 1), (False, 0.9)])
def test_a_fused_optimiser_skips_its_step_on_a_flag(skip, result):
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    torch_private.step_unless(torch.tensor(skip), torch.optim.Adam([weight], 0.1, fused=True))
    assert weight.item() == pytest.approx(result)


def test_the_allocator_has_a_call_that_ends_a_capture():
    assert callable(torch.cuda.memory._cuda_endAllocateToPool)
