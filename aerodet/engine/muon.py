"""Muon (Jordan et al. 2024): a matrix moves along its orthogonalised momentum.

AdamW's steps are dominated by a few directions, such as that of the features' mean, which limits
its learning rate. Muon gives all directions the same length.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from aerodet.modeling.precision import number_type
from aerodet.torch_private import foreach_lerp, foreach_lerp_, foreach_mul_, foreach_sub_

_MOMENTUM = 0.95
# The root mean square of a typical AdamW step, divided by the learning rate. With it, one learning
# rate suits both optimisers.
_STEP_SIZE = 0.2
# The root mean square of a newly initialised layer's weights, roughly.
_INITIAL_RMS = 0.08
# Narrower matrices are last layers, whose rows are independent.
_MIN_SIDE = 32
# The work per weight grows with the rows that are orthogonalised together.
_BLOCK = 128
# The authors' Newton-Schulz coefficients. Five iterations take singular values to between about 0.7
# and 1.2.
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


def suits_muon(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(parameter.flatten(1).shape) >= _MIN_SIDE


def orthogonalised(matrices: Tensor) -> Tensor:
    """Return (B, m, n) matrices with the same singular vectors, and values near 1."""
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x, (a, b, c) = matrices / (norms + 1e-20), _COEFFICIENTS
    tall = x.shape[1] > x.shape[2]
    for _ in range(_ITERATIONS):
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, *((x, polynomial) if tall else (polynomial, x)), beta=a)
    return x


def _direction(matrices: Tensor) -> Tensor:
    """Orthogonalise (B, m, n) matrices block by block, to a root mean square of about 1."""
    _, rows, columns = matrices.shape
    if rows > columns > _BLOCK:  # blocks are cut from the shorter side
        return _direction(matrices.mT).mT
    whole = rows > columns or rows % _BLOCK
    blocks = matrices.reshape(-1, rows if whole else _BLOCK, columns)
    return orthogonalised(blocks).view(matrices.shape).mul_(max(rows, columns) ** 0.5)


class Muon(torch.optim.AdamW):
    """Muon for the matrices and convolutions that suit it, and fused AdamW for the rest.

    In a group marked `relative`, a matrix's steps are in proportion to its size at the start.
    Pretrained backbones differ tenfold in that, so no single learning rate would suit them all. A
    group marked `adamw` uses only AdamW.

    Attributes:
        found_inf: as for fused AdamW, 1 skips the step, without synchronising with the device.
    """

    found_inf: Tensor | None = None

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, weight_decay: float) -> None:
        super().__init__(groups, lr, weight_decay=weight_decay, fused=True)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if self.found_inf is not None and self.found_inf.is_cpu and self.found_inf:
            return
        hidden = {}  # gradients that AdamW must not see
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None and suits_muon(parameter) and not group.get("adamw"):
                    by_shape[parameter.shape].append(parameter)
                    hidden[parameter] = parameter.grad
            for parameters in by_shape.values():
                # Batch them on a GPU, for fewer launches. On a CPU, one fits the cache better.
                for chunk in zip(parameters) if parameters[0].is_cpu else [parameters]:
                    self._update(list(chunk), group)
        for parameter in hidden:
            parameter.grad = None
        super().step()
        for parameter, grad in hidden.items():
            parameter.grad = grad

    def _update(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                size = parameter.square().mean().sqrt() / _INITIAL_RMS
                scale = size if group.get("relative") else torch.ones_like(size)
                self.state[parameter] = {"momentum": torch.zeros_like(parameter), "scale": scale}
        # Channels last, as the fast path keeps its convolutions.
        gradients = [parameter.grad.movedim(1, -1) for parameter in parameters]  # type: ignore[union-attr]
        momenta = [self.state[parameter]["momentum"].movedim(1, -1) for parameter in parameters]
        scales = torch.stack([self.state[parameter]["scale"] for parameter in parameters])
        decay: Any = group["lr"] * group["weight_decay"]
        if self.found_inf is not None and not self.found_inf.is_cpu:
            finite = self.found_inf == 0
            gradients = list(torch.stack(gradients).where(finite, torch.stack(momenta)))
            scales, decay = scales * finite, decay * finite
        foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        updates = torch.stack(foreach_lerp(gradients, momenta, _MOMENTUM))  # Nesterov momentum
        in_bf16 = number_type(updates.device) == torch.bfloat16
        steps = _direction(updates.flatten(2).bfloat16() if in_bf16 else updates.flatten(2))
        steps = (steps * scales[:, None, None]).reshape(updates.shape).movedim(-1, 2)
        foreach_mul_(parameters, 1 - decay)
        foreach_sub_(parameters, steps.unbind(), alpha=group["lr"] * _STEP_SIZE)
