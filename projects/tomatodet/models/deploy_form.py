"""A model's inference-only form, and its preprocessing as a traceable module."""

import copy
from typing import Any

import torch
from mmcv.cnn import ConvModule
from mmengine.model import ImgDataPreprocessor
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def convert_to_deploy(model: Any) -> Any:
    """Return a float32 copy for inference only, with blocks reparameterized and batch norms folded."""
    model = copy.deepcopy(model).float().eval().requires_grad_(False)
    for block in list(model.modules()):
        if hasattr(block, "switch_to_deploy"):
            block.switch_to_deploy()
    for module in list(model.modules()):
        if not isinstance(module, ConvModule) or module.order[:2] != ("conv", "norm"):
            continue
        if isinstance(module.conv, nn.Conv2d) and isinstance(module.norm, nn.BatchNorm2d):
            module.conv = fuse_conv_bn_eval(module.conv, module.norm)
            delattr(module, module.norm_name)
            module.norm_name, module.with_norm = None, False
    return model.eval()


class ImagePreprocessor(nn.Module):
    """The channel conversion and normalization of a detector's `data_preprocessor`, without its padding.

    Maps (B, H, W, 3) BGR uint8 images to the (B, 3, H, W) float32 network input. It can be traced and
    captured in a CUDA graph.

    Args:
        data_preprocessor: An mmengine `ImgDataPreprocessor`, the base of mmdet's and mmyolo's.

    Attributes:
        scale: (3,) factors, in BGR order.
        offset: (3,) terms added after scaling, in BGR order.
        has_offset: Whether `offset` is non-zero. Otherwise the addition is omitted.
        swap_channels: Whether the network takes RGB.
    """

    scale: Tensor
    offset: Tensor

    def __init__(self, data_preprocessor: nn.Module) -> None:
        super().__init__()
        if not isinstance(data_preprocessor, ImgDataPreprocessor):
            raise ValueError(
                "`model.data_preprocessor` must be an ImgDataPreprocessor, such as "
                f"mmdet.DetDataPreprocessor, got {type(data_preprocessor).__name__}"
            )
        mean, std = torch.zeros(3, dtype=torch.float64), torch.ones(3, dtype=torch.float64)
        if data_preprocessor._enable_normalize:
            mean, std = (x.cpu().double().flatten() for x in (data_preprocessor.mean, data_preprocessor.std))
        self.swap_channels = bool(data_preprocessor._channel_conversion)
        if self.swap_channels:
            mean, std = mean.flip(0), std.flip(0)
        self.register_buffer("scale", (1 / std).float().expand(3).clone(), persistent=False)
        self.register_buffer("offset", (-mean / std).float().expand(3).clone(), persistent=False)
        self.has_offset = bool(mean.any())
        # Runtimes fuse a scalar factor into the input conversion.
        self._uniform_scale = float(self.scale[0]) if len(std.unique()) == 1 else None

    def forward(self, images: Tensor) -> Tensor:
        # In this order OpenVINO sees that the bytes already have the layout of its convolutions.
        images = images.float() * (self._uniform_scale or self.scale)
        if self.has_offset:
            images = images + self.offset
        images = images.permute(0, 3, 1, 2)
        return images.flip(1) if self.swap_channels else images
