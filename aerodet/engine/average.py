"""An exponential moving average (EMA) of the weights, which is steadier than any one step's."""

from typing import Any

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from aerodet.torch_private import foreach_lerp_


def build_ema(model: nn.Module, fraction: float) -> AveragedModel:
    """Return an EMA whose decay grows, so that it spans about the last `fraction` of the steps."""

    def update(averages: Any, values: Any, _: Tensor | int) -> None:
        if averages[0].is_floating_point():  # a norm's batch counter is not
            # The last argument is this count on the device, and reading that would synchronise.
            foreach_lerp_(averages, values, 1 / (1 + fraction * int(ema.n_averaged)))

    ema = AveragedModel(model, multi_avg_fn=update, use_buffers=True)
    return ema
