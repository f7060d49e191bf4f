"""Replacements for the convolutions that torch trains slowly or incorrectly on a CPU."""

import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn
from torch.nn import functional as F

from tomatodet.models.kernels import can_use_kernels
from tomatodet.models.kernels.batch_norm import apply_norm_act, is_supported_norm
from tomatodet.models.kernels.depthwise import depthwise_conv2d, is_supported_depthwise


class DepthwiseConv2d(nn.Conv2d):
    """A depthwise convolution that trains on the compiled kernel."""

    def forward(self, input: Tensor) -> Tensor:
        # The kernel checks no bounds, so torch must reject a wrong shape.
        is_valid = input.ndim == 4 and input.shape[1] == self.in_channels and input.numel() > 0
        is_supported = self.bias is None and self.weight.dtype == torch.float32  # folding BN adds a bias
        if self.training and is_valid and is_supported and can_use_kernels(input):
            return depthwise_conv2d(input, self.weight)
        return super().forward(input)


class FusedConvModule(ConvModule):
    """A `ConvModule` whose batch normalization and activation train as one compiled kernel."""

    def forward(self, x: Tensor, activate: bool = True, norm: bool = True) -> Tensor:
        if not (self.training and activate and norm and self.with_norm and can_use_kernels(x)):
            return super().forward(x, activate, norm)
        if not isinstance(self.conv, DepthwiseConv2d):
            x = x.contiguous(memory_format=torch.channels_last)  # torch would copy a slice in both passes
        x, activation = self.conv(x), self.activate if self.with_activation else None
        if can_use_kernels(x) and is_supported_norm(x, self.norm, activation):
            return apply_norm_act(x, self.norm, activation)
        return activation(self.norm(x)) if activation else self.norm(x)


class SubsampledConv2d(nn.Conv2d):
    """A strided 1x1 convolution. torch's corrupts memory when it trains on few channels in channels-last."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu):
            return super().forward(input)
        subsampled = input[..., :: self.stride[0], :: self.stride[1]]
        subsampled = subsampled.contiguous(memory_format=torch.channels_last)
        return F.conv2d(subsampled, self.weight, self.bias, groups=self.groups)


def replace_convolutions(model: nn.Module) -> nn.Module:
    """Give the supported convolutions of `model` this module's classes, in place, and return it.

    Parameters, state-dict keys and eval mode are unchanged.
    """
    for layer in model.modules():
        is_plain_unit = type(layer) is ConvModule and layer.order == ("conv", "norm", "act")
        if is_plain_unit and not layer.with_explicit_padding and not layer.efficient_conv_bn_eval_forward:
            layer.__class__ = FusedConvModule
        if type(layer) is not nn.Conv2d:
            continue
        if (layer.kernel_size, layer.padding) == ((1, 1), (0, 0)) and layer.stride != (1, 1):
            layer.__class__ = SubsampledConv2d
        elif is_supported_depthwise(layer):
            layer.__class__ = DepthwiseConv2d
    return model
