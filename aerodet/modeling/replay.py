"""Replaying a network as a CUDA graph. On small batches, launching kernels takes the most time."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# Recording costs about this many runs, and each graph keeps its own inputs and outputs.
_RUNS_BEFORE_RECORDING, _MAX_GRAPHS = 4, 8

Function = Callable[..., Sequence[Tensor]]

_held: ContextVar[list[Any] | None] = ContextVar("held", default=None)


def may_keep(like: Tensor) -> bool:
    """Whether code may use tensors from an earlier call, if it passes them through `hold`."""
    if torch.compiler.is_compiling():
        return False
    capturing = like.is_cuda and torch.cuda.is_current_stream_capturing()
    return not capturing or _held.get() is not None


def hold[Value](value: Value) -> Value:
    """Keep tensors alive for as long as the graph that is being recorded, which will read them."""
    if (held := _held.get()) is not None:
        held.append(value)
    return value


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch's own belongs to the device that recorded first."""
    return torch.cuda.Stream(device)


@contextmanager
def capture(graph: Any, pool: Any, device: torch.device) -> Iterator[None]:
    """Record the block's kernels into a graph, instead of running them."""
    # Other threads go on reading and pinning tiles meanwhile.
    recording = torch.cuda.graph(graph, pool, _recording_stream(device), "thread_local")
    # A recording that fails does not switch back from its own stream.
    with torch.cuda.stream(torch.cuda.current_stream()), recording:
        yield


class _Graph(NamedTuple):
    graph: Any
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    held: list[Any]

    def run(self, *inputs: Tensor) -> list[Tensor]:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        self.graph.replay()
        return [output.clone() for output in self.outputs]


class Replay:
    """Runs a function of CUDA tensors, from a graph once its inputs' shapes have recurred.

    The function must not wait for the device or copy from the host.
    """

    def __init__(self) -> None:
        self._usable = True
        self.forget()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy of a model has other weights to read

    def forget(self, state: Hashable = None) -> None:
        self._state, self._runs = state, Counter[Hashable]()
        self._graphs: dict[Hashable, Function] = {}
        self._pool: Any = None  # the memory that the graphs share

    def __call__(
        self, function: Function, inputs: Sequence[Tensor], state: Hashable
    ) -> Sequence[Tensor]:
        """`state` changes whenever the function would compute something else."""
        if state != self._state:
            self.forget(state)
        shapes = tuple(tensor.shape for tensor in inputs)
        with torch.cuda.device_of(inputs[0]):
            if shapes in self._graphs:
                return self._graphs[shapes](*inputs)
            outputs = function(*inputs)
            self._runs[shapes] += 1
            due = self._runs[shapes] == _RUNS_BEFORE_RECORDING and len(self._graphs) < _MAX_GRAPHS
            if due and self._usable and self._has_room():
                try:
                    self._pool = self._pool or torch.cuda.graph_pool_handle()
                    recorded = self._record(function, inputs)
                    with torch.no_grad():
                        found = recorded(*inputs)
                        torch.testing.assert_close(found, list(outputs), rtol=1e-3, atol=1e-3)
                    self._graphs[shapes] = recorded
                except (RuntimeError, AssertionError) as error:
                    cause = str(error).partition("\n")[0]
                    logger.warning("No CUDA graph (MODEL.COMPILE never skips the try): %s", cause)
                    self._usable = False
            return outputs

    def _has_room(self) -> bool:
        return True

    def _record(self, function: Function, inputs: Sequence[Tensor]) -> Function:
        graph, own = torch.cuda.CUDAGraph(), [torch.zeros_like(tensor) for tensor in inputs]
        held: list[Any] = []
        token = _held.set(held)
        try:
            with capture(graph, self._pool, own[0].device):
                return _Graph(graph, own, function(*own), held).run
        finally:
            _held.reset(token)
