"""YOLO11's path-aggregation neck, optionally with ACmix on its outputs."""

from collections.abc import Sequence

import torch
from mmyolo.models.utils import make_divisible, make_round
from mmyolo.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from tomatodet.models.conv import SILU_CFG, TorchInitModule, build_conv, set_activation

from .acmix import ACmix
from .c3k2 import C3k2


@MODELS.register_module()
class YOLO11PAFPN(TorchInitModule):
    """Takes and returns feature maps at strides 8, 16 and 32.

    Args:
        in_channels: Channels of the inputs, before `widen_factor`.
        out_channels: Channels of the outputs, before `widen_factor`.
        deepen_factor: Multiplies the two inner blocks of each C3k2.
        widen_factor: Multiplies all channel counts.
        acmix: Pass each output through ACmix before it feeds the head and the next level.
        act_cfg: Config of the activation.
        all_nested: Use C3k inner blocks in every C3k2, as the m and larger scales do, not only at stride 32.
        init_cfg: mmengine initialization config.
    """

    def __init__(
        self,
        in_channels: Sequence[int] = (512, 512, 1024),
        out_channels: Sequence[int] = (256, 512, 1024),
        deepen_factor: float = 1.0,
        widen_factor: float = 1.0,
        acmix: bool = False,
        act_cfg: dict = SILU_CFG,
        all_nested: bool = False,
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        in3, in4, in5 = (make_divisible(c, widen_factor) for c in in_channels)
        out3, out4, out5 = (make_divisible(c, widen_factor) for c in out_channels)
        num_blocks = make_round(2, deepen_factor)
        self.top_down = nn.ModuleList(
            [C3k2(in5 + in4, out4, num_blocks, all_nested), C3k2(out4 + in3, out3, num_blocks, all_nested)]
        )
        self.downsample = nn.ModuleList(build_conv(c, c, 3, stride=2) for c in (out3, out4))
        self.bottom_up = nn.ModuleList(
            [C3k2(out3 + out4, out4, num_blocks, all_nested), C3k2(out4 + in5, out5, num_blocks, nested=True)]
        )
        self.acmix = nn.ModuleList(ACmix(c) if acmix else nn.Identity() for c in (out3, out4, out5))
        set_activation(self, act_cfg)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        in3, in4, in5 = inputs
        inner4 = self.top_down[0](torch.cat([F.interpolate(in5, scale_factor=2), in4], 1))
        inner3 = self.top_down[1](torch.cat([F.interpolate(inner4, scale_factor=2), in3], 1))
        outputs = [self.acmix[0](inner3)]
        for level, lateral in enumerate((inner4, in5)):
            merged = torch.cat([self.downsample[level](outputs[-1]), lateral], 1)
            outputs.append(self.acmix[level + 1](self.bottom_up[level](merged)))
        return tuple(outputs)
