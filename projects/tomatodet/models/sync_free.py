"""Indexing, copies and batch preprocessing that do not make the host wait for a GPU."""

from typing import Any

import torch
from mmdet.models import DetDataPreprocessor
from mmyolo.registry import MODELS
from torch import Tensor
from torch.nn import functional as F


def select_indices(mask: Tensor) -> Tensor:
    """Return the indices of the elements of a 1D boolean `mask` that need computing.

    On a CPU these are the true elements. On a GPU, counting them would synchronize with the host, so every
    index is returned. The caller must therefore still apply `mask` to its results.
    """
    if mask.is_cpu:
        return mask.nonzero()[:, 0]
    return torch.arange(len(mask), device=mask.device)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy from the host is asynchronous."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    if device.type == "cuda" and tensor.numel() and not tensor.is_pinned():
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


@MODELS.register_module()
class AsyncDetDataPreprocessor(DetDataPreprocessor):
    """`DetDataPreprocessor`, with the same arguments and results, without its host synchronizations.

    The base class synchronizes to swap the channels, and copies each annotation tensor separately. For a
    training batch that is one stacked tensor, this class copies only the images, asynchronously.

    Attributes:
        keep_annotations_on_host: Enables that path. `TaskAlignedDetector` sets it if its head copies the
            annotations itself.
    """

    keep_annotations_on_host = False

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        images = data["inputs"]
        is_supported = isinstance(images, Tensor) and self.batch_augments is None
        if not (training and self.keep_annotations_on_host and is_supported):
            return super().forward(data, training)
        images = copy_to_device(images, self.device)
        images = (images.flip(1) if self._channel_conversion else images).float()
        if self._enable_normalize:
            images = (images - self.mean) / self.std
        bottom, right = (-size % self.pad_size_divisor for size in images.shape[2:])
        if bottom or right:
            images = F.pad(images, (0, right, 0, bottom), value=self.pad_value)
        return {"inputs": images, "data_samples": data["data_samples"]}
