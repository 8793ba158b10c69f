"""Replaying a network as a CUDA graph. On small batches, launching kernels takes the most time."""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aerodet.torch_private import stop_allocating_to_pool

logger = logging.getLogger(__name__)

# A capture costs about this many runs, and each graph keeps its own inputs and outputs.
_RUNS_BEFORE_CAPTURE, _MAX_GRAPHS = 4, 8

Function = Callable[..., Sequence[Tensor]]

_kept_alive: ContextVar[list[Any] | None] = ContextVar("kept_alive", default=None)


def may_cache(like: Tensor) -> bool:
    """Whether code may use tensors from an earlier call, if it passes them to `keep_alive`."""
    if torch.compiler.is_compiling():
        return False
    capturing = like.is_cuda and torch.cuda.is_current_stream_capturing()
    return not capturing or _kept_alive.get() is not None


def keep_alive[Value](value: Value) -> Value:
    """Keep tensors alive for as long as the graph that is being captured, which will read them."""
    if (kept := _kept_alive.get()) is not None:
        kept.append(value)
    return value


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _recover_from_failed_capture(device: torch.device, pool: Any) -> None:
    """Take PyTorch's allocator and random generator out of capture mode.

    Otherwise the allocator never frees its cache again, and every random operator raises.
    """
    stop_allocating_to_pool(device, pool)
    generator = torch.cuda.default_generators[device.index]
    generator.graphsafe_set_state(generator.clone_state())


class _Graph(NamedTuple):
    graph: Any
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    kept_alive: list[Any]

    def run(self, *inputs: Tensor) -> list[Tensor]:
        for static, given in zip(self.inputs, inputs, strict=True):
            static.copy_(given)
        self.graph.replay()
        return [output.clone() for output in self.outputs]


class Replay:
    """Runs a function of CUDA tensors, from a graph once it has seen their shapes a few times.

    The function must not synchronise with the device or copy from the host.
    """

    def __init__(self) -> None:
        self._usable = True
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self.reset()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy of a model has other weights, so it needs other graphs

    def reset(self, state: Hashable = None) -> None:
        """Drop all graphs."""
        self._state, self._runs = state, Counter[Hashable]()
        self._graphs: dict[Hashable, Function] = {}
        self._pool: Any = None  # the memory that the graphs share

    def __call__(
        self, function: Function, inputs: Sequence[Tensor], state: Hashable
    ) -> Sequence[Tensor]:
        """`state` changes whenever the function would compute something else."""
        if state != self._state:
            self.reset(state)
        shapes = tuple(tensor.shape for tensor in inputs)
        with torch.cuda.device_of(inputs[0]):
            if shapes in self._graphs:
                return self._graphs[shapes](*inputs)
            outputs = function(*inputs)
            self._runs[shapes] += 1
            due = self._runs[shapes] == _RUNS_BEFORE_CAPTURE and len(self._graphs) < _MAX_GRAPHS
            if due and self._usable and self._has_memory():
                try:
                    graphed = self._graphed(function, inputs)
                    with torch.no_grad():
                        replayed = graphed(*inputs)
                        torch.testing.assert_close(replayed, list(outputs), rtol=1e-3, atol=1e-3)
                    self._graphs[shapes] = graphed
                except (RuntimeError, AssertionError) as error:
                    # Ending a failed capture raises a second error, which does not name the cause.
                    cause = str(error.__context__ or error).partition("\n")[0]
                    logger.warning("No CUDA graph (`MODEL.COMPILE never` skips them): %s", cause)
                    self._usable = False
            return outputs

    def _has_memory(self) -> bool:
        return True

    def _graphed(self, function: Function, inputs: Sequence[Tensor]) -> Function:
        """Capture `function`, and return a function that replays it."""
        graph, static = torch.cuda.CUDAGraph(), [torch.zeros_like(tensor) for tensor in inputs]
        kept: list[Any] = []
        token = _kept_alive.set(kept)
        try:
            with self._capture(graph, static[0].device):
                return _Graph(graph, static, function(*static), kept).run
        finally:
            _kept_alive.reset(token)

    @contextmanager
    def _capture(self, graph: Any, device: torch.device) -> Iterator[None]:
        """Capture the block's kernels into a graph, instead of running them."""
        # Graphs of one stream share a cuBLAS workspace, which some PyTorch releases free with any
        # of them. So each `Replay` has a stream, from another pool than the ordinary streams'.
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device, priority=-1)
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        # With "thread_local", other threads can go on reading and pinning tiles.
        capturing = torch.cuda.graph(graph, self._pool, self._streams[device], "thread_local")
        # A failed capture does not restore the current stream.
        restoring_stream = torch.cuda.stream(torch.cuda.current_stream())
        try:
            # Collecting a discarded model's graphs would make this capture fail.
            with _without_garbage_collection(), restoring_stream, capturing:
                yield
        except RuntimeError:
            _recover_from_failed_capture(device, self._pool)
            raise
