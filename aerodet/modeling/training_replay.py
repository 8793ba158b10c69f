"""Replaying a network's forward and backward passes as two CUDA graphs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from aerodet.modeling.replay import Function, Replay
from aerodet.torch_private import foreach_mul

# Atomic sums come in any order, and 16-bit layers magnify that difference.
_GRADIENT_TOLERANCE = 0.05


class _GraphPair(NamedTuple):
    """Two graphs and their static tensors. `grads` are of the inputs and then of the parameters."""

    forward: Any
    backward: Any
    inputs: list[Tensor]
    outputs: list[Tensor]
    output_grads: dict[int, Tensor]
    grads: list[Tensor | None]


class TrainingReplay(Replay):
    """A `Replay` whose outputs have gradients, for the inputs and for a model's parameters.

    The function is a method of that model. The next call overwrites its outputs, so they must be
    backpropagated through before that, and only once.
    """

    def _has_memory(self) -> bool:
        """The graphs reserve the memory of one pass, and batches of other shapes need as much."""
        free, total = torch.cuda.mem_get_info()
        allowed = torch.cuda.get_per_process_memory_fraction() * total
        spare = min(free, allowed - torch.cuda.memory_reserved())
        return spare > 1.5 * torch.cuda.max_memory_allocated()

    def _graphed(self, function: Any, inputs: Sequence[Tensor]) -> Function:
        model = function.__self__
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        # Autograd ties a parameter to the stream that first used it, which a capture must not
        # touch. So the capture gets new parameters that share the memory of the real ones.
        aliases = {name: nn.Parameter(parameter.detach()) for name, parameter in trained.items()}
        static = [part.detach().clone().requires_grad_(part.requires_grad) for part in inputs]

        def capture() -> _GraphPair:
            return self._capture_pair(function, static, list(aliases.values()))

        renamed: dict[str, Tensor] = {f"model.{name}": alias for name, alias in aliases.items()}
        pair = torch.func.functional_call(_Holder(model, capture), renamed, ())
        grads = pair.grads[len(static) :]
        used = [p for p, grad in zip(trained.values(), grads, strict=True) if grad is not None]
        pair.grads[len(static) :] = [grad for grad in grads if grad is not None]

        def graphed(*given: Tensor) -> list[Tensor]:
            return list(_Replayed.apply(pair, *given, *used))

        replayed, expected = (_gradient(run(*inputs), used) for run in (graphed, function))
        if not (replayed - expected).norm() <= _GRADIENT_TOLERANCE * expected.norm():
            raise RuntimeError("its gradient differs from an ordinary backward pass's.")
        return graphed

    def _capture_pair(
        self, function: Function, inputs: list[Tensor], parameters: list[nn.Parameter]
    ) -> _GraphPair:
        forward, backward, device = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), inputs[0].device
        with self._capture(forward, device):
            outputs = function(*inputs)
        output_grads = {n: torch.zeros_like(o) for n, o in enumerate(outputs) if o.requires_grad}
        leaves = [*inputs, *parameters]
        differentiable = [leaf for leaf in leaves if leaf.requires_grad]
        with self._capture(backward, device):
            roots, incoming = [outputs[n] for n in output_grads], [*output_grads.values()]
            results = iter(torch.autograd.grad(roots, differentiable, incoming, allow_unused=True))
        grads = [next(results) if leaf.requires_grad else None for leaf in leaves]
        detached = [output.detach() for output in outputs]
        return _GraphPair(forward, backward, inputs, detached, output_grads, grads)


def _gradient(outputs: Sequence[Tensor], parameters: list[nn.Parameter]) -> Tensor:
    """Return the flat gradient of an arbitrary function of all the outputs."""
    total = torch.stack([part.float().sin().mean() for part in outputs]).sum()
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(total, parameters)])


class _Holder(nn.Module):
    """Lets `functional_call` run any function of a model."""

    def __init__(self, model: nn.Module, function: Callable[[], Any]) -> None:
        super().__init__()
        self.model, self.forward = model, function


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pair: _GraphPair, *tensors: Tensor) -> tuple[Tensor, ...]:
        for static, given in zip(pair.inputs, tensors, strict=False):
            static.copy_(given)
        pair.forward.replay()
        outputs = tuple(output.detach() for output in pair.outputs)
        ctx.mark_non_differentiable(
            *(o for n, o in enumerate(outputs) if n not in pair.output_grads)
        )
        ctx.pair = pair
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        pair = ctx.pair
        for number, static in pair.output_grads.items():
            static.copy_(incoming[number])
        pair.backward.replay()
        # Return copies: autograd would keep these tensors, and the next pass would overwrite them.
        copies = iter(foreach_mul([grad for grad in pair.grads if grad is not None], 1))
        return None, *(None if grad is None else next(copies) for grad in pair.grads)
