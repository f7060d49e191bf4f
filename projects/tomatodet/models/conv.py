"""The Conv-BN-activation module of both detectors, and its initialization."""

from mmcv.cnn import ConvModule, build_activation_layer
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn import functional as F

NORM_CFG = dict(type="BN", momentum=0.03, eps=0.001)
SILU_CFG = dict(type="SiLU", inplace=True)


def build_conv(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 1,
    stride: int = 1,
    groups: int = 1,
    act_cfg: dict | None = SILU_CFG,
) -> ConvModule:
    """Build a bias-free convolution with "same" padding, followed by batch norm and an activation.

    Args:
        in_channels: Input channels.
        out_channels: Output channels.
        kernel_size: Odd kernel size.
        stride: Convolution stride.
        groups: Convolution groups.
        act_cfg: Config of the activation, or None for no activation.
    """
    return ConvModule(
        in_channels,
        out_channels,
        kernel_size,
        stride=stride,
        padding=kernel_size // 2,
        groups=groups,
        norm_cfg=NORM_CFG,
        act_cfg=act_cfg,
    )


def set_activation(root: nn.Module, act_cfg: dict) -> None:
    """Replace the activation of every `ConvModule` under `root` that has one with `act_cfg`."""
    for module in list(root.modules()):
        if isinstance(module, ConvModule) and module.with_activation:
            module.act_cfg, module.activate = act_cfg, build_activation_layer(act_cfg)


def reset_conv_weights(root: nn.Module) -> None:
    """Reinitialize the convolutions of every `ConvModule` under `root` uniformly in ±1/sqrt(fan-in).

    That is torch's default, for which YOLO's recipes are tuned; mmcv's default is Kaiming normal.
    """
    for module in root.modules():
        if isinstance(module, ConvModule):
            for layer in module.conv.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.reset_parameters()


def pad_kernel(weight: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Zero-pad a convolution's `weight` to a larger kernel, which is equivalent under "same" padding.

    Returns:
        A tensor of `shape`, or `weight` itself unless only its kernel is smaller, by an even amount.
    """
    if weight.ndim != 4 or len(shape) != 4 or weight.shape[:2] != tuple(shape[:2]):
        return weight
    rows, columns = shape[2] - weight.shape[2], shape[3] - weight.shape[3]
    if min(rows, columns) < 0 or rows % 2 or columns % 2 or rows == columns == 0:
        return weight
    return F.pad(weight, (columns // 2, columns // 2, rows // 2, rows // 2))


class TorchInitModule(BaseModule):
    """A module that is initialized by `reset_conv_weights` unless it has an `init_cfg`."""

    def init_weights(self) -> None:
        if self.init_cfg is None:
            reset_conv_weights(self)
        else:
            super().init_weights()
