"""An exponential moving average (EMA) of the weights, which is steadier than any one step's."""

from copy import deepcopy

import torch
from torch import Tensor, nn


class WeightAverage:
    """Keeps `model`, a copy whose weights average about the last `share` of the steps so far."""

    def __init__(self, trained: nn.Module, share: float) -> None:
        self.model, self.share = deepcopy(trained), share
        self._own, self._trained = _numbers(self.model), _numbers(trained)

    def update(self, steps_before: int) -> None:
        torch._foreach_lerp_(self._own, self._trained, 1 / (1 + self.share * steps_before))


def _numbers(model: nn.Module) -> list[Tensor]:
    return [value for value in model.state_dict().values() if value.is_floating_point()]
