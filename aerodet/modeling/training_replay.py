"""Replaying a network's forward and backward passes as two CUDA graphs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from aerodet.modeling.replay import Function, Replay, capture
from aerodet.torch_private import foreach_mul


class TrainingReplay(Replay):
    """A `Replay` whose outputs have gradients, for the inputs and for a model's parameters.

    The function is a method of that model. Its outputs hold until the next call, and must be
    backpropagated through once before it.
    """

    def _has_room(self) -> bool:
        """The graphs keep a pass's memory to themselves, and batches of other shapes need more."""
        free, total = torch.cuda.mem_get_info()
        allowed = torch.cuda.get_per_process_memory_fraction() * total
        spare = min(free, allowed - torch.cuda.memory_reserved())
        return spare > 1.5 * torch.cuda.max_memory_allocated()

    def _record(self, function: Any, inputs: Sequence[Tensor]) -> Function:
        model = function.__self__
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        # Autograd ties a parameter to the stream that first used it, which a recording must not
        # touch. So it gets new parameters that share the memory of the real ones.
        aliases = {name: nn.Parameter(parameter.detach()) for name, parameter in trained.items()}
        own = [part.detach().clone().requires_grad_(part.requires_grad) for part in inputs]

        def record() -> _Passes:
            return _record_passes(function, own, list(aliases.values()), self._pool)

        renamed: dict[str, Tensor] = {f"model.{name}": alias for name, alias in aliases.items()}
        passes = torch.func.functional_call(_Holder(model, record), renamed, ())
        used = [
            p
            for p, grad in zip(trained.values(), passes.grads[len(own) :], strict=True)
            if grad is not None
        ]
        passes.grads[len(own) :] = [grad for grad in passes.grads[len(own) :] if grad is not None]
        return lambda *given: list(_Replayed.apply(passes, *given, *used))


class _Holder(nn.Module):
    """Lets `functional_call` run any function of a model."""

    def __init__(self, model: nn.Module, function: Callable[[], Any]) -> None:
        super().__init__()
        self.model, self.forward = model, function


class _Passes(NamedTuple):
    """Two graphs and their fixed tensors. `grads` are of the inputs and then of the parameters."""

    forward: Any
    backward: Any
    inputs: list[Tensor]
    outputs: list[Tensor]
    output_grads: dict[int, Tensor]
    grads: list[Tensor | None]


def _record_passes(
    function: Function, inputs: list[Tensor], parameters: list[nn.Parameter], pool: Any
) -> _Passes:
    forward, backward, device = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), inputs[0].device
    with capture(forward, pool, device):
        outputs = function(*inputs)
    incoming = {n: torch.zeros_like(part) for n, part in enumerate(outputs) if part.requires_grad}
    leaves = [*inputs, *parameters]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    with capture(backward, pool, device):
        roots = [outputs[n] for n in incoming]
        found = iter(torch.autograd.grad(roots, wanted, [*incoming.values()], allow_unused=True))
    grads: list[Tensor | None] = [next(found) if leaf.requires_grad else None for leaf in leaves]
    return _Passes(forward, backward, inputs, [part.detach() for part in outputs], incoming, grads)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *tensors: Tensor) -> tuple[Tensor, ...]:
        for own, given in zip(passes.inputs, tensors, strict=False):
            own.copy_(given)
        passes.forward.replay()
        outputs = tuple(output.detach() for output in passes.outputs)
        ctx.mark_non_differentiable(
            *(o for n, o in enumerate(outputs) if n not in passes.output_grads)
        )
        ctx.passes = passes
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        passes = ctx.passes
        for number, own in passes.output_grads.items():
            own.copy_(incoming[number])
        passes.backward.replay()
        # Copies, as autograd would keep these tensors, and the next pass would overwrite them.
        copies = iter(foreach_mul([grad for grad in passes.grads if grad is not None], 1))
        return None, *(None if grad is None else next(copies) for grad in passes.grads)
