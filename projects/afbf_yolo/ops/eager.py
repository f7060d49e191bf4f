"""The portable operators with less memory traffic, for a GPU and wherever the CPU kernels do not apply."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from . import portable


def _attend_tiles(query: Tensor, key: Tensor, value: Tensor, in_window: Tensor) -> Tensor:
    bias = (~in_window.T).to(query.dtype) * portable.MASKED_LOGIT
    logits = query @ key.transpose(2, 3) + bias
    # The last axis has the fast kernel. With `dtype`, autocast does not store the weights in float32; the
    # kernel still accumulates in float32.
    return logits.softmax(3, dtype=logits.dtype) @ value


def window_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """See `afbf_yolo.ops.window_attention`."""
    return portable.window_attention(query, key, value, _attend_tiles)


class _WeightedTapSum(torch.autograd.Function):
    """Accumulates in place. Autograd would allocate, zero and add two full maps for each tap's slices."""

    @staticmethod
    def forward(ctx: Any, padded: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(padded, weights)
        taps = portable.slice_taps(padded, math.isqrt(weights.shape[1]))
        tap_weights = weights.split(1, 1)
        out = taps[0] * tap_weights[0]
        for tap, weight in zip(taps[1:], tap_weights[1:], strict=True):
            out.addcmul_(tap, weight)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        padded, weights = ctx.saved_tensors
        size = math.isqrt(weights.shape[1])
        padded_gradient = torch.zeros_like(padded)
        for tap, weight in zip(portable.slice_taps(padded_gradient, size), weights.split(1, 1), strict=True):
            tap.addcmul_(gradient, weight)
        weight_gradients = [(tap * gradient).sum(1) for tap in portable.slice_taps(padded, size)]
        return padded_gradient, torch.stack(weight_gradients, 1)


def dynamic_filter(x: Tensor, logits: Tensor, scale: int) -> Tensor:
    """See `afbf_yolo.ops.dynamic_filter`."""
    if scale > 1:
        return portable.dynamic_filter(x, logits, scale)
    padding = math.isqrt(logits.shape[1]) // 2
    return _WeightedTapSum.apply(F.pad(x, [padding] * 4), logits.softmax(1).to(x.dtype))
