"""Whether mmcv's compiled ops support a tensor's device."""

from mmcv.ops import get_compiling_cuda_version
from torch import Tensor


def has_cuda_ops(tensor: Tensor) -> bool:
    """Return whether `tensor` is on a GPU and mmcv has CUDA ops, which need a CUDA toolkit to build."""
    return tensor.is_cuda and get_compiling_cuda_version() != "not available"
