"""Several processes as one job: joining them, and what they exchange."""

import gc
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from detectron2.engine.launch import DEFAULT_TIMEOUT
from detectron2.utils import comm
from torch import nn

from aerodet.errors import AerodetError


@contextmanager
def torchrun_group(device: str | None = None) -> Iterator[None]:
    """Join the other processes if `torchrun` started this one; otherwise do nothing."""
    if not dist.is_torchelastic_launched():
        yield
        return
    warnings.filterwarnings("ignore", "TypedStorage")  # from Detectron2's `gather`
    on_gpu = torch.cuda.is_available() and device != "cpu"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=DEFAULT_TIMEOUT)
    try:
        yield
    except BaseException:
        if not on_gpu:  # NCCL would wait for the others, which are waiting for this process
            leave_group()
        raise
    leave_group()


def leave_group() -> None:
    """End this process's groups, if it has any, and their threads.

    A group's threads run until nothing refers to it. One that frees a tensor while Python exits
    aborts the process, and the launcher then kills the others, whatever they are writing.
    """
    if dist.is_initialized():
        comm._get_global_gloo_group.cache_clear()
        dist.destroy_process_group()
        gc.collect()  # a model under `DistributedDataParallel` may be in a cycle


@contextmanager
def together() -> Iterator[None]:
    """End a block in all processes at once. A user's error in any of them is raised in all."""
    try:
        yield
    except (AerodetError, OSError) as error:
        comm.all_gather(error)
        raise
    for other in filter(None, comm.all_gather(None)):
        raise other


def copy_main_weights(model: nn.Module) -> None:
    """Give every process's model the weights of the main one's."""
    if comm.get_world_size() > 1:
        for value in model.state_dict().values():
            dist.broadcast(shared := value.contiguous(), 0)
            value.copy_(shared)


def average_gradients(model: nn.Module) -> None:
    """Replace each gradient by its mean over the processes, in one exchange."""
    if (processes := comm.get_world_size()) == 1:
        return
    gradients = []
    for weight in model.parameters():
        if weight.requires_grad:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
    dist.all_reduce(flat := torch.cat([part.flatten() for part in gradients]).div_(processes))
    means = flat.split([part.numel() for part in gradients])
    for part, mean in zip(gradients, means, strict=True):
        part.copy_(mean.view(part.shape))
