"""YOLO11's backbone."""

from collections.abc import Sequence
from typing import Any

from mmyolo.models.backbones import BaseBackbone
from mmyolo.models.layers import SPPFBottleneck
from mmyolo.models.utils import make_divisible, make_round
from mmyolo.registry import MODELS
from torch import nn

from tomatodet.models.conv import NORM_CFG, SILU_CFG, TorchInitModule, build_conv, set_activation

from .c2psa import C2PSA
from .c3k2 import C3k2


@MODELS.register_module()
class YOLO11Backbone(TorchInitModule, BaseBackbone):
    """A stem (output index 0, stride 4) and four stages (indices 1 to 4; strides 4, 8, 16 and 32).

    Args:
        stage_channels: The stages' output channels before `widen_factor`. The stem has half of the first.
        deepen_factor: Multiplies the two inner blocks of each C3k2 and C2PSA.
        widen_factor: Multiplies all channel counts.
        act_cfg: Config of the activation.
        all_nested: Use C3k inner blocks in every stage, as the m and larger scales do, not only the last two.
        **kwargs: Arguments of mmyolo's `BaseBackbone`: `out_indices`, `frozen_stages`, `norm_eval`,
            `plugins`, `input_channels` and `init_cfg`.
    """

    def __init__(
        self,
        stage_channels: Sequence[int] = (256, 512, 512, 1024),
        deepen_factor: float = 1.0,
        widen_factor: float = 1.0,
        act_cfg: dict = SILU_CFG,
        all_nested: bool = False,
        **kwargs: Any,
    ) -> None:
        in_channels = [stage_channels[0] // 2, *stage_channels[:-1]]
        nested = [all_nested or stage_index >= 2 for stage_index in range(len(stage_channels))]
        super().__init__(
            list(zip(in_channels, stage_channels, nested, strict=True)),
            deepen_factor,
            widen_factor,
            norm_cfg=NORM_CFG,
            act_cfg=act_cfg,
            **kwargs,
        )
        set_activation(self, act_cfg)

    def build_stem_layer(self) -> nn.Module:
        channels = self.arch_setting[0][0]
        hidden_channels, out_channels = (
            make_divisible(c, self.widen_factor) for c in (channels // 2, channels)
        )
        return nn.Sequential(
            build_conv(self.input_channels, hidden_channels, 3, stride=2),
            build_conv(hidden_channels, out_channels, 3, stride=2),
        )

    def build_stage_layer(self, stage_idx: int, setting: tuple[int, int, bool]) -> list[nn.Module]:
        in_channels, out_channels = (make_divisible(c, self.widen_factor) for c in setting[:2])
        nested, num_blocks = setting[2], make_round(2, self.deepen_factor)
        if stage_idx == 0:
            return [C3k2(in_channels, out_channels, num_blocks, nested, expand_ratio=0.25)]
        if stage_idx == 1:
            return [
                build_conv(in_channels, in_channels, 3, stride=2),
                C3k2(in_channels, out_channels, num_blocks, nested, expand_ratio=0.25),
            ]
        stage = [
            build_conv(in_channels, out_channels, 3, stride=2),
            C3k2(out_channels, out_channels, num_blocks, nested),
        ]
        if stage_idx == self.num_stages - 1:
            stage += [SPPFBottleneck(out_channels, out_channels), C2PSA(out_channels, num_blocks)]
        return stage
