"""Distributed jobs: the process group, and what its processes exchange."""

import gc
import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from detectron2.engine.launch import DEFAULT_TIMEOUT
from detectron2.utils import comm
from torch import nn

from aerodet.errors import AerodetError

# Time for the process that failed first to say why. Once any has ended, the launcher ends the rest.
_SECONDS_TO_EXPLAIN = 10


def device_in(overrides: Sequence[str]) -> str | None:
    """Return the device that `KEY VALUE ...` settings name, if any."""
    return dict(zip(overrides[::2], overrides[1::2], strict=False)).get("MODEL.DEVICE")


@contextmanager
def torchrun_group(device: str | None = None) -> Iterator[None]:
    """Join the other processes if `torchrun` started this one; otherwise do nothing.

    The job prints the main process's info messages, each warning once, and only the first error.
    """
    if not dist.is_torchelastic_launched():
        yield
        return
    warnings.filterwarnings("ignore", "TypedStorage")  # from Detectron2's `gather`
    on_gpu, once = torch.cuda.is_available() and device != "cpu", _Once()
    for handler in logging.getLogger("aerodet").handlers:
        handler.addFilter(once)
    try:
        if on_gpu:
            _select_local_gpu()
        dist.init_process_group("nccl" if on_gpu else "gloo", timeout=DEFAULT_TIMEOUT)
        yield
    except BaseException as error:
        is_secondary = isinstance(error, Exception | SystemExit) and not once.is_first("failure")
        if not on_gpu:  # NCCL would wait for the others, which are waiting for this process
            leave_group()
        if is_secondary:
            time.sleep(_SECONDS_TO_EXPLAIN)
            raise SystemExit(1) from None
        raise
    leave_group()


def _select_local_gpu() -> None:
    needed, present = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    if needed > present:
        raise AerodetError(
            f"torchrun started {needed} processes here, and each needs a GPU, but this machine has "
            f"{present}. Lower --nproc-per-node."
        )
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


class _Once(logging.Filter):
    """Lets one process print each message. They agree through torchrun's store, without waiting."""

    def __init__(self) -> None:
        super().__init__()
        store = next(dist.rendezvous("env://"))[0]
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        self._store, self._pid = dist.PrefixStore(f"aerodet/{attempt}", store), os.getpid()

    def is_first(self, text: str) -> bool:
        try:
            # A forked data loader worker must not write to its parent's connection.
            return os.getpid() != self._pid or self._store.add(text, 1) == 1
        except dist.DistError:  # the machine with the store has ended
            return True

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return os.environ["RANK"] == "0"
        return self.is_first(record.getMessage())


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


def by_main[Result](work: Callable[[], Result]) -> Result:
    """Call `work` in the main process alone. All wait for it, and get its result or its error."""
    comm.all_gather(None)  # the others may still be reading what it is about to change
    with together():
        result = work() if comm.is_main_process() else None
    return comm.all_gather(result)[0]


def copy_main_weights(model: nn.Module) -> None:
    """Give every process's model the weights of the main one's."""
    if comm.get_world_size() > 1:
        for value in model.state_dict().values():
            dist.broadcast(shared := value.contiguous(), 0)
            value.copy_(shared)


def average_gradients(model: nn.Module) -> None:
    """Replace each gradient by its mean over the processes, in one all-reduce."""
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
