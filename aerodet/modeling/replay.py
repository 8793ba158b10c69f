"""Replaying a network as a CUDA graph. On small batches, launching kernels takes the most time."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# Recording costs about this many runs, and each graph keeps its own inputs and outputs.
_RUNS_BEFORE_RECORDING, _MAX_GRAPHS = 4, 8

Function = Callable[..., Sequence[Tensor]]
Value = TypeVar("Value")

_held: ContextVar[list[Any] | None] = ContextVar("held", default=None)


def may_keep(like: Tensor) -> bool:
    """Whether code may use tensors from an earlier call, if it passes them through `hold`."""
    if torch.compiler.is_compiling():
        return False
    capturing = like.is_cuda and torch.cuda.is_current_stream_capturing()
    return not capturing or _held.get() is not None


def hold(value: Value) -> Value:
    """Keep tensors alive for as long as the graph that is being recorded, which will read them."""
    if (held := _held.get()) is not None:
        held.append(value)
    return value


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch's own belongs to the device that recorded first."""
    return torch.cuda.Stream(device)


class _Graph(NamedTuple):
    graph: Any
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    held: list[Any]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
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
        self._graphs: dict[Hashable, _Graph] = {}

    def __call__(
        self, function: Function, inputs: Sequence[Tensor], state: Hashable
    ) -> Sequence[Tensor]:
        """`state` changes whenever the function would compute something else."""
        if state != self._state:
            self.forget(state)
        shapes = tuple(tensor.shape for tensor in inputs)
        with torch.cuda.device_of(inputs[0]):
            if shapes in self._graphs:
                return self._graphs[shapes].run(inputs)
            outputs = function(*inputs)
            self._runs[shapes] += 1
            due = self._runs[shapes] == _RUNS_BEFORE_RECORDING and len(self._graphs) < _MAX_GRAPHS
            if due and self._usable:
                try:
                    self._graphs[shapes] = self._record(function, inputs, outputs)
                except (RuntimeError, AssertionError) as error:
                    cause = str(error).partition("\n")[0]
                    logger.warning("No CUDA graph (MODEL.COMPILE never skips the try): %s", cause)
                    self._usable = False
            return outputs

    def _record(
        self, function: Function, inputs: Sequence[Tensor], expected: Sequence[Tensor]
    ) -> _Graph:
        """Return a graph that has given the `expected` outputs."""
        graph, own = torch.cuda.CUDAGraph(), [torch.zeros_like(tensor) for tensor in inputs]
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        stream = _recording_stream(own[0].device)
        # Other threads go on reading and pinning tiles meanwhile.
        recording = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
        held: list[Any] = []
        token = _held.set(held)
        try:
            # A recording that fails does not switch back from its own stream.
            with torch.cuda.stream(torch.cuda.current_stream()), recording:
                recorded = _Graph(graph, own, function(*own), held)
        finally:
            _held.reset(token)
        torch.testing.assert_close(recorded.run(inputs), list(expected), rtol=1e-3, atol=1e-3)
        return recorded
