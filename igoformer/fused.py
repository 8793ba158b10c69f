"""The kernels of `interaction_triton` as one differentiable operator. Triton loads on first use.

Shapes: P queries, T RoI positions, M groups of D channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def _result_like(rois: Tensor, *_: Tensor) -> Tensor:
    return rois.new_empty(rois.transpose(1, 2).shape)


@torch.library.custom_op("aerodet::interactions", mutates_args=())
def interactions(rois: Tensor, filters: Tensor, shared: Tensor) -> Tensor:
    """Map (P, T, M, D) RoI features to (P, M, T, D), under (P, 2 * M * D * D) filters."""
    from igoformer.interaction_triton import forward_kernel, launch

    launch(forward_kernel, rois, filters, shared, out := _result_like(rois))
    return out


@torch.library.custom_op("aerodet::interactions_backward", mutates_args=())
def _gradients(rois: Tensor, filters: Tensor, shared: Tensor, grad: Tensor) -> list[Tensor]:
    from igoformer.interaction_triton import backward_kernel, launch

    d_rois, d_filters = rois.new_empty(rois.shape), filters.new_empty(filters.shape)
    parts = shared.new_empty(len(rois), len(shared) - rois.shape[1], shared.shape[1])
    launch(backward_kernel, rois, filters, shared, grad, d_rois, d_filters, parts)
    return [d_rois, d_filters, F.pad(parts.sum(0), (0, 0, 0, rois.shape[1]))]


interactions.register_fake(_result_like)
_gradients.register_fake(lambda *inputs: [part.new_empty(part.shape) for part in inputs[:3]])
interactions.register_autograd(
    lambda ctx, grad: tuple(_gradients(*ctx.saved_tensors, grad)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
