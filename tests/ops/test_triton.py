"""The Triton kernels. Triton picks its mode on import, so each check runs in its own process."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")


def agree_with_pytorch(device):
    from aerodet.ops import gather_triton
    from aerodet.ops.gather import Gather, TorchKernels

    torch.manual_seed(0)
    for count, taps, channels in (37, 16, 256), (70, 12, 24), (0, 4, 8):
        table = torch.randn(50, channels, device=device, requires_grad=True)
        weight = torch.randn(count, taps, device=device, requires_grad=True)
        index = torch.randint(50, (count, taps), device=device, dtype=torch.int32)
        grad, results = torch.randn(count, channels, device=device), []
        for kernels in gather_triton, TorchKernels:
            out = Gather.apply(table, index, weight, kernels)
            results.append([out, *torch.autograd.grad(out, (table, weight), grad)])
        torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def compile_for_hopper():
    import triton
    from triton.backends.compiler import GPUTarget

    from aerodet.ops import gather_triton as ops

    for taps, channels, data in (16, 256, "*bf16"), (64, 32, "*fp32"):
        pointers = {
            ops.forward_kernel: ("*fp32", data),
            ops.table_gradient_kernel: ("*fp32", "*fp32"),
            ops.weight_gradient_kernel: (data, "*fp32"),
        }
        for kernel, last_two in pointers.items():
            types = [data, "*i32", *last_two, "i32", *["constexpr"] * 4]
            signature = dict(zip(kernel.arg_names, types, strict=True))
            source = triton.compiler.ASTSource(kernel, signature, ops.constants(taps, channels))
            compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
            assert ".target sm_90" in compiled.asm["ptx"]
            assert compiled.asm["cubin"]


@pytest.mark.parametrize(
    ("call", "interpret"), [("agree_with_pytorch('cpu')", "1"), ("compile_for_hopper()", "0")]
)
def test_without_a_gpu(call, interpret, tmp_path, pytestconfig):
    command = [sys.executable, "-c", f"from tests.ops.test_triton import *; {call}"]
    env = os.environ | {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        command, env=env, cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    agree_with_pytorch("cuda")
