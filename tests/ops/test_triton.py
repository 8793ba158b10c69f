"""The Triton kernels. Triton picks its mode on import, so each check runs in its own process."""

import os
import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from scipy.optimize import linear_sum_assignment

from aerodet.modeling.precision import number_type
from aerodet.ops.convolution import FusedConvolution, convolve_plain
from aerodet.ops.deformable import sample_fused, sample_plain
from aerodet.ops.pyramid import Pyramid
from igoformer.interaction import CrossAttention

pytest.importorskip("triton")

SHAPES = (5, 7), (3, 4), (1, 1)


def gather_agrees(device, dtype):
    from aerodet.ops import gather_torch, gather_triton

    torch.manual_seed(0)
    for count, taps, channels in (37, 16, 256), (70, 12, 24), (0, 4, 8):
        table, grad = (torch.randn(n, channels, device=device).to(dtype) for n in (50, count))
        weight = torch.randn(count, taps, device=device)
        index = torch.randint(50, (count, taps), device=device, dtype=torch.int32)
        results = []
        for kernels, kind in (gather_triton, dtype), (gather_torch, torch.float32):
            rows, incoming, total = table.to(kind), grad.to(kind), torch.ones_like(table).float()
            kernels.add_table_gradient(total, incoming, index, weight)
            out = kernels.forward(rows, index, weight).float()
            results.append([out, total, kernels.weight_gradient(incoming, rows, index)])
        torch.testing.assert_close(*results, atol=1e-4, rtol=torch.finfo(dtype).eps)


def sampling_agrees(device, dtype):
    """The result and every gradient, against `grid_sample`. Some samples are off the maps."""
    torch.manual_seed(0)
    pyramid = Pyramid([torch.empty(2, 1, *shape, device=device) for shape in SHAPES], [8, 16, 32])
    for queries, heads, width in (37, 2, 32), (5, 3, 12):
        values = torch.randn(2, sum(h * w for h, w in SHAPES), heads, width, device=device)
        x, y, weights = torch.rand(3, 2, queries, heads, 6, device=device)
        inputs = [
            t.requires_grad_() for t in (values.to(dtype), 100 * x - 25, 80 * y - 25, weights)
        ]
        grad, results = torch.randn(2, queries, heads * width, device=device).to(dtype), []
        for sample in sample_fused, sample_plain:
            out = sample(pyramid, *inputs).to(dtype)
            results.append([out, *torch.autograd.grad(out, inputs, grad)])
        torch.testing.assert_close(*results, atol=1e-4, rtol=2 * torch.finfo(dtype).eps)
    wild = [torch.full_like(x, value) for value in (torch.nan, torch.inf, -1e30)]
    found = [sample_fused(pyramid, values, place, y, weights) for place in wild]
    assert found[0].isnan().all() and found[1].isnan().all() and not found[2].any()


def convolutions_agree(device, dtype, tolerance):
    """The result and every gradient, against PyTorch's in float64: a stem, blocks and an FPN."""
    torch.manual_seed(0)
    cases = (3, 16, 7, 2, 0, True), (48, 80, 3, 1, 1, True), (32, 144, 1, 2, 0, False)
    for channels, outputs, side, stride, shrunk, relu in *cases, (80, 32, 1, 1, 2, False):
        shapes = [(2, channels, 10, 14), (outputs, channels, side, side), (outputs,)]
        shapes += [(2, outputs, 10 // shrunk, 14 // shrunk)] if shrunk else []
        given, results = [torch.randn(shape, device=device).to(dtype) for shape in shapes], []
        grad = torch.randn(2, outputs, 10 // stride, 14 // stride, device=device)
        for run, kind in (FusedConvolution.apply, dtype), (convolve_plain, float):
            inputs = [part.detach().to(kind).requires_grad_() for part in given]
            out = run(*[*inputs, None][:4], stride, side // 2, relu)
            out = out if relu else out.mul_(2)  # timm's own layers work in place
            results.append([out, *torch.autograd.grad(out, inputs, grad.to(kind))])
        for found, expected in zip(*results, strict=True):
            assert (found - expected).norm() < tolerance * expected.norm()
    given[0][0, 0, 0, 0] = torch.nan
    assert FusedConvolution.apply(*given, 1, 0, True).isnan().sum() == outputs


def interactions_agree(device, dtype, tolerance):
    """The result and every gradient, against the modules in float64."""
    torch.manual_seed(0)
    for channels, groups, size in (64, 2, 7), (48, 3, 3):
        layer = CrossAttention(channels, groups, size, ("MDI", "IGA")).to(device)
        for parameter in layer.steps.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
        rois = torch.randn(3, size**2, groups, channels // groups, device=device).to(dtype)
        filters = (0.3 * torch.randn(3, sum(layer.filter_sizes), device=device)).to(dtype)
        grad, results = torch.randn_like(rois).transpose(1, 2), []
        for run, kind in (layer.interact_fused, dtype), (deepcopy(layer).double().interact, float):
            inputs = [part.detach().to(kind).requires_grad_() for part in (rois, filters)]
            out, weights = run(*inputs), run.__self__.steps.parameters()
            results.append([out, *torch.autograd.grad(out, [*inputs, *weights], grad.to(kind))])
        for found, expected in zip(*results, strict=True):
            assert (found - expected).norm() < tolerance * expected.norm()


def assignments_agree(device, sizes):
    from aerodet.ops import assignment_triton

    torch.manual_seed(0)
    for queries, counts in sizes:
        bounds = torch.tensor([0, *counts], device=device).cumsum(0).int()
        costs = torch.randn(3, sum(counts), queries, device=device)
        costs[1] = costs[1].round()  # ties
        costs[2] = 0.1 * costs[2] + 5 * costs[2, 0]  # all objects want the same queries
        chosen = assignment_triton.solve(costs, bounds)
        for stage, found in zip(costs.cpu().double(), chosen.cpu(), strict=True):
            for table, own in zip(stage.split(counts), found.split(counts), strict=True):
                rows, best = linear_sum_assignment(table)
                assert len(own.unique()) == len(own)
                assert table[rows, own].sum() == pytest.approx(table[rows, best].sum())


def interpret():
    from triton.runtime import interpreter

    def patch_tensor(tensor, scope, usual=interpreter._patch_lang_tensor):
        """It calls int() on a loop's bound, an array of one number, which NumPy 2.4 refuses."""
        usual(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_tensor
    assignments_agree("cpu", [(7, [7, 0, 1, 4])])
    # The interpreter has no bf16.
    for dtype, tolerance in (torch.float32, 1e-5), (torch.float16, 0.03):
        gather_agrees("cpu", dtype)
        sampling_agrees("cpu", dtype)
        interactions_agree("cpu", dtype, tolerance)
        convolutions_agree("cpu", dtype, min(tolerance, 0.005))


def build(kernel, types, constants, options=None):
    import triton
    from triton.backends.compiler import GPUTarget

    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(types) if "*" in kind}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    assert ".target sm_90" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= 99 << 10  # the least that a card with bf16 has
    return compiled


def compile_for_hopper():
    from aerodet.ops import assignment_triton as assignment
    from aerodet.ops import convolution_triton as convolution
    from aerodet.ops import deformable_triton as sampling
    from aerodet.ops import gather_triton as ops
    from igoformer import interaction_triton as fused

    build(assignment.kernel, ["*fp32", "*i32", "*i64", "i32", "i32"], {"BLOCK": 512})
    for taps, channels, data in (16, 256, "*bf16"), (64, 32, "*fp32"):
        pointers = {
            ops.forward_kernel: ("*fp32", data),
            ops.table_gradient_kernel: ("*fp32", "*fp32"),
            ops.weight_gradient_kernel: (data, "*fp32"),
        }
        for kernel, last_two in pointers.items():
            build(kernel, [data, "*i32", *last_two, "i32"], ops.constants(taps, channels))
    forward, sizes = ["*i32", "*bf16", *["*fp32"] * 3, "*bf16"], sampling.constants(8, 32, 16, 4)
    build(sampling.forward_kernel, [*forward, "i32", "i32"], sizes)
    build(sampling.backward_kernel, [*forward, *["*fp32"] * 4, "i32", "i32"], sizes)
    types = ["*bf16", "*bf16", "*fp32", "*bf16", "*bf16", *["i32"] * 12, "fp32"]
    for shape in (1 << 19, 64, 21, 7), (1 << 19, 256, 64, 1), (1 << 19, 256, 768, 3):
        sizes = convolution.options(*shape)
        options = {name: sizes.pop(name) for name in ("num_warps", "num_stages")}
        build(convolution.kernel, types, {"PADDED": True} | sizes, options)
    forward, sizes = ["*bf16", "*bf16", "*fp32", "*bf16"], fused.constants(49, 8, 32)
    build(fused.forward_kernel, forward, sizes, fused.OPTIONS)
    build(fused.backward_kernel, [*forward, "*bf16", "*bf16", "*fp32"], sizes, fused.OPTIONS)


@pytest.mark.parametrize(
    ("call", "interpreted"), [("interpret()", "1"), ("compile_for_hopper()", "0")]
)
def test_without_a_gpu(call, interpreted, tmp_path, pytestconfig):
    command = [sys.executable, "-c", f"from tests.ops.test_triton import *; {call}"]
    env = os.environ | {"TRITON_INTERPRET": interpreted, "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        command, env=env, cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    assignments_agree("cuda", [(1, [1]), (20, [20, 0, 3]), (500, [30, 500]), (900, [1, 400])])
    for dtype in torch.float32, number_type(torch.device("cuda")):
        gather_agrees("cuda", dtype)
        sampling_agrees("cuda", dtype)
    if number_type(torch.device("cuda")) == torch.bfloat16:
        interactions_agree("cuda", torch.bfloat16, 0.12)
        convolutions_agree("cuda", torch.bfloat16, 0.01)
