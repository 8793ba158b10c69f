"""Fitting a batch into a device's memory, and handling out-of-memory errors."""

import gc
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from aerodet.errors import AerodetError
from aerodet.modeling.replay import Replay

logger = logging.getLogger(__name__)


# The messages of PyTorch, CUDA and Triton; of the CPU's allocator; and of cuDNN and cuBLAS.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|ALLOC(ATION)?_FAILED")
# The ratio of a pass's peak memory, fragmentation included, to its saved activations.
_PEAK_FACTOR = 1.5
# A weight's gradient, and the optimiser's one or two moments.
_COPIES_PER_WEIGHT = 3


class OutOfMemoryError(AerodetError):
    """A device has too little memory for the work."""


@contextmanager
def enough_memory(advice: str) -> Iterator[None]:
    """Turn running out of memory, on any device, into a message with `advice`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
            raise
        raise OutOfMemoryError(f"Out of memory. {advice}") from None


def free_memory(device: torch.device) -> float:
    """Return the bytes that this process can still put on a GPU."""
    with torch.cuda.device(device):
        free, total = torch.cuda.mem_get_info()
        allowed = torch.cuda.get_per_process_memory_fraction() * total
        return min(free + torch.cuda.memory_reserved(), allowed) - torch.cuda.memory_allocated()


class Passes:
    """Splits a model's batches into passes (micro-batches) that fit in memory.

    Attributes:
        limit: the most tiles in a pass, or 0 for any number. It never increases.
    """

    def __init__(self, model: nn.Module, limit: int = 0) -> None:
        self.model, self.limit = model, limit

    def size(self, tiles: int) -> int:
        """Return the tiles per pass that split a batch into the fewest and most even passes."""
        return math.ceil(tiles / math.ceil(tiles / (self.limit or tiles)))

    def run[Result](self, work: Callable[[int], Result], tiles: int) -> Result:
        """Call `work(tiles per pass)`, and again with half as many while it runs out of memory."""
        advice = "Even one tile does not fit: lower TILES.SIZE, or use a smaller model."
        while True:
            size = self.size(tiles)
            try:
                with enough_memory(advice):
                    return work(size)
            except OutOfMemoryError:
                if size == 1:
                    raise
            # Outside the handler, the error no longer keeps the failed pass's tensors alive.
            self.limit = math.ceil(size / 2)
            logger.warning("Out of memory: tiles per pass go from %d to %d.", size, self.limit)
            for part in vars(self.model).values():
                if isinstance(part, Replay):  # its graphs hold memory for the larger passes
                    part.reset()
            gc.collect()

    def fit_training(self, forward: Callable[[int], object], tiles: int) -> None:
        """Lower the limit to what a GPU has room for, from a trial of `forward(tiles)`.

        Catching the error is not enough: some drivers fall back to host memory, which is very slow.
        """
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        device, size = weights[0].device, self.size(tiles)
        if device.type != "cuda" or size == 1:
            return

        def bytes_per_tile(count: int) -> float:
            before, _kept = torch.cuda.memory_allocated(device), forward(count)
            return max(1, torch.cuda.memory_allocated(device) - before) / count

        gc.collect()
        per_tile = _PEAK_FACTOR * self.run(bytes_per_tile, 2)
        free = free_memory(device)
        room = free - _COPIES_PER_WEIGHT * sum(weight.nbytes for weight in weights)
        if (fitting := max(1, int(room / per_tile))) < self.size(tiles):
            self.limit = fitting
            logger.info(
                "The GPU has %.1f GiB free, so a step's %d tiles go in passes of %d.",
                *(free / 2**30, tiles, self.size(tiles)),
            )
