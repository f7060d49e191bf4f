"""Tensors as the NumPy arrays that the kernels read and write."""

import numpy as np
import torch
from torch import Tensor


def view_as_array(tensor: Tensor) -> np.ndarray:
    """Return an array that shares `tensor`'s memory. NumPy has no bfloat16, so that is viewed as uint16."""
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def view_pixels(maps: Tensor) -> tuple[np.ndarray, int]:
    """Return the flat memory of (B, C, H, W) `maps` in pixel order, and the stride between pixels.

    Channels-last maps, and slices of their channels, are not copied.
    """
    batch_size, channels, height, width = maps.shape
    stride = maps.stride(3)
    if stride < channels or maps.stride() != (height * width * stride, 1, width * stride, stride):
        maps, stride = maps.contiguous(memory_format=torch.channels_last), channels
    size = (batch_size * height * width - 1) * stride + channels
    return view_as_array(maps.detach().as_strided([size], [1])), stride
