"""Small layers that both decoders use."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aerodet.errors import AerodetError


class ExactLinear(nn.Linear):
    """A last layer that stays in fp32, since bf16 would round many scores to one value."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` with the right gradients in 16 bits on a CPU.

    There PyTorch's kernel adds up those of the weight and the bias in 16 bits, so that the sums
    stop growing after a few hundred rows.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and x.itemsize == 2 and torch.is_grad_enabled()):
            return super().forward(x)
        plain = F.layer_norm(x, self.normalized_shape, eps=self.eps)
        return torch.addcmul(self.bias.to(x.dtype), plain, self.weight.to(x.dtype))


class ClassLayer:
    """Marks a module whose tensors have one row per class, which fine-tuning may reinitialise."""


class Scorer(nn.Linear):
    """Logits that start at a probability of 0.01."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.01)
        nn.init.constant_(self.bias, -math.log(99))


class Classifier(Scorer, ClassLayer):
    """One logit per class."""


class ExactClassifier(Classifier, ExactLinear):
    """A `Classifier` for the scores that users see."""


def zeroed(layer: nn.Linear) -> nn.Linear:
    """Initialise a layer to zero, so that a box head first leaves its boxes as they are."""
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(*widths: int) -> nn.Sequential:
    """Return linear layers with a ReLU between each two."""
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU(True))]
    return nn.Sequential(*layers[:-1])


def offset_head(channels: int, outputs: int) -> nn.Sequential:
    """Return three linear layers that start by predicting no offset."""
    last = zeroed(ExactLinear(channels, outputs))
    return nn.Sequential(*mlp(channels, channels, channels), nn.ReLU(True), last)


def sine_embedding(values: Tensor, width: int, temperature: float = 10_000) -> Tensor:
    """Encode (..., D) values in [0, 1] as (..., D * width) sines and cosines."""
    exponents = torch.arange(0, width, 2, device=values.device) / width
    phases = values[..., None] * (2 * math.pi / temperature**exponents)
    return torch.stack([phases.sin(), phases.cos()], -1).flatten(-3)


def check_heads(channels: int, heads: int) -> None:
    if heads < 1 or channels % heads:
        raise AerodetError(f"{channels} channels cannot be divided among {heads} heads.")


class SelfAttention(nn.Module):
    """Attention among (B, N, C) queries, with a residual and a LayerNorm."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        check_heads(channels, heads)
        self.heads = heads
        self.query_key = nn.Linear(channels, 2 * channels)
        self.value = nn.Linear(channels, channels)
        self.output = nn.Linear(channels, channels)
        self.norm = LayerNorm(channels)

    def forward(
        self, x: Tensor, position: Tensor | None = None, allowed: Tensor | None = None
    ) -> Tensor:
        """`position` is added to queries and keys. `allowed[i, j]` lets query i attend to j."""
        parts = *self.query_key(x if position is None else x + position).chunk(2, -1), self.value(x)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(query, key, value, allowed)
        return self.norm(x + self.output(mixed.transpose(1, 2).flatten(2)))


class FeedForward(nn.Module):
    """Two linear layers, with a residual and a LayerNorm."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.layers = mlp(channels, hidden, channels)
        self.norm = LayerNorm(channels)

    def forward(self, x: Tensor) -> Tensor:
        # On a batch the hidden values would be a view, which an in-place ReLU makes autograd copy.
        return self.norm(x + self.layers(x.flatten(0, -2)).view(x.shape))


def xavier(*modules: nn.Module) -> None:
    """Apply Xavier initialisation to every matrix in `modules`, as both papers' baselines do."""
    for module in modules:
        for parameter in module.parameters():
            if parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter)


def pick(values: Tensor, index: Tensor) -> Tensor:
    """Return the rows (B, N) of (B, L, C) values, as (B, N, C)."""
    return values[torch.arange(index.shape[0], device=index.device)[:, None], index]
