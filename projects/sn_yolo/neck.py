"""SN-YOLO's neck: YOLOv8's, with CPSCA on the stride-16 output."""

from collections.abc import Sequence
from typing import Any

import torch
from mmyolo.models import YOLOv8PAFPN
from mmyolo.models.utils import make_divisible
from torch import Tensor

from sn_yolo.registry import MODELS, register_module


@register_module
class SNNeck(YOLOv8PAFPN):
    """A three-level `YOLOv8PAFPN` whose stride-16 output passes through attention before it is used.

    Its inputs are three feature maps and, for a color prior, the stride-16 image that `SNBackbone` appends.

    Args:
        attention: Config of the attention module, without `in_channels`.
        **kwargs: Arguments of `YOLOv8PAFPN`, such as `in_channels`, `out_channels` and `act_cfg`.
    """

    def __init__(self, attention: dict, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        channels = make_divisible(self.out_channels[1], self.widen_factor)
        self.attention = MODELS.build(dict(attention, in_channels=channels))

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        p3, p4, p5, *colors = inputs
        p4 = self.top_down_layers[0](torch.cat([self.upsample_layers[0](p5), p4], 1))
        p3 = self.top_down_layers[1](torch.cat([self.upsample_layers[1](p4), p3], 1))
        p4 = self.bottom_up_layers[0](torch.cat([self.downsample_layers[0](p3), p4], 1))
        p4 = self.attention(p4, *colors)
        p5 = self.bottom_up_layers[1](torch.cat([self.downsample_layers[1](p4), p5], 1))
        return p3, p4, p5
