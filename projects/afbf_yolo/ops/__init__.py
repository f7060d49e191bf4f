"""The two operators that ACmix and FreqFusion add to a network, dispatched by device and tracing state."""

from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from tomatodet.models.kernels import can_use_kernels

from . import eager, portable


def _select_implementation(x: Tensor) -> ModuleType:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return portable
    if can_use_kernels(x):
        return import_module(f"{__name__}.fused")  # numba is slow to import
    return eager


def window_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute unscaled four-head attention of each pixel over its reflection-padded 7x7 window.

    Args:
        query: (B, C, H, W), where channel c belongs to head c % 4.
        key: The same shape and channel order.
        value: The same shape and channel order.

    Returns:
        (B, C, H, W), with each head's channels contiguous.
    """
    return _select_implementation(query).window_attention(query, key, value)


def dynamic_filter(x: Tensor, logits: Tensor, scale: int = 1) -> Tensor:
    """Filter zero-padded `x` with a separate k x k kernel for each output pixel, as CARAFE does.

    Args:
        x: (B, C, H, W) input.
        logits: (B, k * k, H * scale, W * scale); a pixel's softmax is its kernel for all channels.
        scale: The upsampling factor.

    Returns:
        (B, C, H * scale, W * scale).
    """
    batch, _, height, width = x.shape
    # The compiled loops check no bounds.
    if (logits.shape[0], *logits.shape[2:]) != (batch, height * scale, width * scale):
        raise ValueError(
            f"`logits` of shape {tuple(logits.shape)} must have {scale} times the resolution of `x`, "
            f"of shape {tuple(x.shape)}"
        )
    return _select_implementation(logits).dynamic_filter(x, logits, scale)
