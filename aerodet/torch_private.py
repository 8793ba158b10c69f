"""Every use of PyTorch's private or undocumented parts. A new release may change any of them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

# Each works on a list of tensors, in a few kernel launches instead of one per tensor.
foreach_lerp, foreach_lerp_ = torch._foreach_lerp, torch._foreach_lerp_
foreach_mul, foreach_mul_ = torch._foreach_mul, torch._foreach_mul_
foreach_sub_ = torch._foreach_sub_


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def version(tensor: Tensor) -> int:
    """Return a counter of the tensor's in-place changes. An inference tensor has none."""
    return 0 if tensor.is_inference() else tensor._version


def step_unless(skip: Tensor, optimizer: torch.optim.Optimizer) -> None:
    """Step a fused optimiser unless `skip` is true, without synchronising with the device."""
    optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
    optimizer.step()


def stop_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """Tell the CUDA allocator that a graph capture has ended, unless PyTorch has done so."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


@contextmanager
def compiler_settings() -> Iterator[None]:
    """Compile the backward pass at once, so that its failure is caught too, and as it will run."""
    from torch._functorch import config

    wanted = {"force_non_lazy_backward_lowering": True, "backward_pass_autocast": "off"}
    known = {name: value for name, value in wanted.items() if hasattr(config, name)}
    # Regions are small already; cutting them up for DDP fails on varying shapes.
    with config.patch(known), torch._dynamo.config.patch(optimize_ddp=False):
        yield


def compiler_error() -> type[Exception]:
    """Return what a failed compilation raises. It is a function since the import is slow."""
    return torch._dynamo.exc.TorchDynamoException
