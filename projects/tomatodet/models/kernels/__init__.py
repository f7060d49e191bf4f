"""Compiled CPU kernels, and the one switch that disables them. Importing this package does not load numba."""

import os

import torch
from torch import Tensor


def can_use_kernels(x: Tensor) -> bool:
    """Return whether the kernels support `x`, and `TOMATODET_CPU_KERNELS=0` does not disable them."""
    is_enabled = os.environ.get("TOMATODET_CPU_KERNELS") != "0"
    return is_enabled and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16)
