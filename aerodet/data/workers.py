"""The processes that load training batches, and what they need of the system."""

import gc
import logging
import resource
import shutil
import signal
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from aerodet.scenes.bands import channel_count

logger = logging.getLogger(__name__)

_SHARED_MEMORY = Path("/dev/shm")
# Two that a worker has prefetched, and the one that the trainer is taking.
_BATCHES_PER_WORKER = 3
_GRACE_SECONDS = 60


def prepare_workers(cfg: CfgNode) -> int:
    """Return how many of DATALOADER.NUM_WORKERS this process has room for.

    Every tensor on its way from a worker takes shared memory and a file descriptor. A container has
    64 MiB of the first by default, and a shell's 1,024 descriptors are too few for a batch of 32.
    """
    wanted, processes = cfg.DATALOADER.NUM_WORKERS, comm.get_world_size()
    if not (wanted and _SHARED_MEMORY.is_dir()):
        return wanted
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    on_this_machine = min(processes, torch.cuda.device_count() or processes)
    tiles = _BATCHES_PER_WORKER * cfg.SOLVER.IMS_PER_BATCH * on_this_machine / processes
    side = cfg.TILES.SIZE * max(cfg.INPUT.SCALE_RANGE, default=1)
    each = tiles * channel_count(cfg.INPUT.BANDS) * side**2
    fitting = int(shutil.disk_usage(_SHARED_MEMORY).free / each)
    if fitting < wanted:
        logger.warning(
            "%s has room for %d of %d loading processes, which may slow training. They need %d MiB "
            "of it, which Docker sets with --shm-size.",
            *(_SHARED_MEMORY, fitting, wanted, wanted * each / 2**20 + 1),
        )
    return min(wanted, fitting)


def start_worker(_: int) -> None:
    """Prepare a forked process to load batches."""
    gc.freeze()  # freeing the trainer's garbage could call CUDA, which aborts a forked process
    # Signals reach the workers too, but the step that is under way still needs its batch.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))
