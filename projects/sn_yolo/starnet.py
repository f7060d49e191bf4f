"""StarNet', SN-YOLO's backbone. Its default sizes are fitted to the paper's parameter count."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sn_yolo.registry import register_module
from tomatodet.models.conv import SILU_CFG, TorchInitModule, build_conv, pad_kernel

RELU6_CFG = dict(type="ReLU6")


class StarProduct(nn.Module):
    """ReLU6(W1 u) * W2 u: the original StarNet's product of two 1x1 convolutions."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.second = nn.Conv2d(in_channels, out_channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu6(self.first(x)) * self.second(x)


class WeightedSum(nn.Module):
    """w1 W1 u + w2 W2 u with softmax weights. It is linear, so it runs as one convolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.second = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.logits = nn.Parameter(torch.zeros(2))

    def merge_weights(self) -> Tensor:
        """Return the (out_channels, in_channels, 1, 1) weight of the equivalent convolution."""
        coefficients = self.logits.softmax(0)
        return coefficients[0] * self.first.weight + coefficients[1] * self.second.weight

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.merge_weights())


@register_module
class StarBlock(nn.Module):
    """A residual block: depthwise convolution, two merged 1x1 expansions, BN, activation, 1x1 projection.

    Args:
        in_channels: Input and output channels.
        expansion: Ratio of the hidden channels to `in_channels`.
        drop_path: Probability of dropping the residual branch for an image in training.
        star_product: Multiply the two expansions instead of summing them.
        kernel_size: Odd kernel size of the depthwise convolution. A smaller stored kernel is zero-padded.
        act_cfg: Activation after the expansion.
    """

    def __init__(
        self,
        in_channels: int,
        expansion: int = 3,
        drop_path: float = 0.0,
        star_product: bool = False,
        kernel_size: int = 7,
        act_cfg: dict = SILU_CFG,
    ) -> None:
        super().__init__()
        if kernel_size < 1 or kernel_size % 2 == 0:
            raise ValueError(f"StarBlock's `kernel_size` must be positive and odd, got {kernel_size}")
        hidden_channels = expansion * in_channels
        self.depthwise = build_conv(in_channels, in_channels, kernel_size, groups=in_channels, act_cfg=None)
        self.expand = build_conv(in_channels, hidden_channels, act_cfg=act_cfg)
        self.expand.conv = (StarProduct if star_product else WeightedSum)(in_channels, hidden_channels)
        self.project = build_conv(hidden_channels, in_channels, act_cfg=None)
        self.drop_path = drop_path

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any) -> None:
        if (key := f"{prefix}depthwise.conv.weight") in state_dict:
            state_dict[key] = pad_kernel(state_dict[key], self.depthwise.conv.weight.shape)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.project(self.expand(self.depthwise(x)))
        if not (self.training and self.drop_path):
            return x + residual
        # One pass over the feature map; mmcv's DropPath followed by a sum takes three.
        return x.addcmul(residual, F.dropout(residual.new_ones(len(x), 1, 1, 1), self.drop_path))

    @torch.no_grad()
    def switch_to_deploy(self) -> None:
        """Merge summed expansions. That leaves three plain `ConvModule`s, whose batch norms export folds."""
        branches = self.expand.conv
        if isinstance(branches, WeightedSum):
            branches.first.weight.copy_(branches.merge_weights())
            self.expand.conv = branches.first


@register_module
class StarNet(TorchInitModule):
    """A stride-2 stem and four stages (strides 4 to 32), each a strided convolution and `StarBlock`s.

    Args:
        widths: Channels of each stage.
        depths: Block count of each stage.
        stem_channels: Output channels of the stem.
        expansion: Ratio of a block's hidden channels to its input channels.
        drop_path: Drop probability of the last block; it rises linearly from 0 at the first.
        star_product: Multiply a block's two expansions instead of summing them.
        out_indices: The stages to return, from 0.
        kernel_size: Odd kernel size of the depthwise convolutions.
        act_cfg: Activation of the blocks.
        stem_act_cfg: Activation of the stem.
        init_cfg: mmengine initialization config.
    """

    def __init__(
        self,
        widths: Sequence[int] = (32, 64, 128, 256),
        depths: Sequence[int] = (3, 3, 3, 1),
        stem_channels: int = 32,
        expansion: int = 3,
        drop_path: float = 0.1,
        star_product: bool = False,
        out_indices: Sequence[int] = (1, 2, 3),
        kernel_size: int = 7,
        act_cfg: dict = SILU_CFG,
        stem_act_cfg: dict = RELU6_CFG,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.out_indices = out_indices
        self.stem = build_conv(3, stem_channels, 3, stride=2, act_cfg=stem_act_cfg)
        drop_probs = iter(torch.linspace(0, drop_path, sum(depths), device="cpu").tolist())
        self.stages = nn.ModuleList()
        for in_channels, width, depth in zip((stem_channels, *widths[:-1]), widths, depths, strict=True):
            stage = nn.Sequential(build_conv(in_channels, width, 3, stride=2, act_cfg=None))
            for _ in range(depth):
                stage.append(
                    StarBlock(width, expansion, next(drop_probs), star_product, kernel_size, act_cfg)
                )
            self.stages.append(stage)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = [self.stem(images)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return tuple(features[index + 1] for index in self.out_indices)
